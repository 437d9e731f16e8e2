"""Runs the Python functions of operators as native kernels. The interpreted operators are the fallback."""
