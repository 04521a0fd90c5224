"""The sections of a space's report."""
