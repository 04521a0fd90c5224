"""Readers of views: array files, tables, frames and word vectors."""
