"""Evaluates a function's syntax tree on symbolic values, and records the operations as IR."""
