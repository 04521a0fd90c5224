"""Fitting a space to paired views."""
