"""Key groups, keyed state, spilling and checkpoint storage."""
