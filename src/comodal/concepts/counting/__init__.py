"""From scenes to count tables."""
