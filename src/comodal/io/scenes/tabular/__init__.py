"""The stages of reading a table as scenes: its columns, its ids and its rows."""
