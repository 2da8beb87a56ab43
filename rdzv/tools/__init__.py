"""The commands that a user types, apart from `rdzv serve`."""
