"""The training side of the template. It knows models, and reaches other machines only through `rdzv`."""
