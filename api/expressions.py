"""The expression constructors, re-exported from Polars."""

from polars import col, lit, when

__all__ = ["col", "lit", "when"]
