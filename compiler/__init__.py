"""Compiles Python functions to native loops over columns. A record that a loop cannot process is left to CPython."""
