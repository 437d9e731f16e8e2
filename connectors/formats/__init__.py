"""Parsers and encoders for CSV, JSON Lines, text and Parquet."""
