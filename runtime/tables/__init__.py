"""Changelog streams: the columnar state table, and the relational operators that are built on it."""
