"""The columnar window operators: vectorized built-in aggregates with the default trigger."""
