"""Sharing a step by the workers' speeds, and telling the user what that comes to."""
