"""The general window operator, which supports any assigner, trigger, evictor and window function."""
