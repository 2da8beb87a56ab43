"""Training a model that is divided among the workers. docs/large-models.md has the guide."""
