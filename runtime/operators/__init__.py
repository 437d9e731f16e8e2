"""Operator implementations, other than windows and process functions."""
