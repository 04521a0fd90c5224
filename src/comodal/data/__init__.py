"""In-memory types: scenes, views, pairs, class labels and ids."""
