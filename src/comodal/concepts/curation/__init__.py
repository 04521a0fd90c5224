"""Curating a data set: repeated texts, confused labels, and applying fixes."""
