"""Numerical and parallel building blocks that know nothing of graphs or spaces."""
