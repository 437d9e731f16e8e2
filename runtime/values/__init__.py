"""The type system. A conversion between Python values and Polars types is exact, or raises `ConversionError`."""
