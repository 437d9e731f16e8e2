"""Converts the saved state of a window with built-in aggregates, after an edit changed them or its operator."""
