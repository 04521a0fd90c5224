"""The sections of a graph's report."""
