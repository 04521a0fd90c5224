"""Recognising the items that a space was already fitted on, after rounding or a transform."""
