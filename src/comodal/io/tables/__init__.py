"""Readers of tables: delimited text, JSON, Parquet, Excel and in-memory frames."""
