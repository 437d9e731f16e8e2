"""The built-in scalar functions and operators. Importing a module registers its functions."""

from tidegate.planner.sql.functions import arithmetic, collections, json, logic, patterns, strings, temporal
from tidegate.planner.sql.functions.registry import FUNCTIONS

__all__ = ["FUNCTIONS", "arithmetic", "collections", "json", "logic", "patterns", "strings", "temporal"]
