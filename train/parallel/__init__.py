"""How the workers share the work: one strategy for each `parallel` mode. docs/large-models.md has the guide."""
