"""Columnar operators that order the records of a key: rolling frames, top-N, deduplication and time-based joins."""
