"""The tasks that come with the template. docs/tasks.md shows how to add your own."""
