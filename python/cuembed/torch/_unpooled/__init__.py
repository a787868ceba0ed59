"""The collection for sequence models, and its results."""
