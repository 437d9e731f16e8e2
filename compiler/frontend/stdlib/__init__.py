"""Built-in functions and methods, written in the Python that the compiler accepts. They are inlined like user code.

The positional arguments are never a `Choice`. `raise` leaves the record to CPython.
"""
