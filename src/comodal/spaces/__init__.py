"""Using a fitted space: transform, search, match, classify, evaluate and export."""
