"""Measuring a space: retrieval, relevance and geometry."""
