"""A text key has the same key group with and without native code."""

import random

import polars as pl

from tidegate.state import key_groups


def test_native_hash_equals_the_stored_format(monkeypatch):
    monkeypatch.setattr(key_groups._NATIVE_HASH_WARM_UP, "remaining_work", 0)
    rng = random.Random(0)
    keys = [None, *("".join(rng.choices("ab\0é😀", k=rng.randrange(30))) for _ in range(2000))]
    for part in keys, keys[1:]:
        expected = key_groups.compute_key_groups(part).tolist()
        assert key_groups.compute_key_groups(pl.DataFrame({"key": part})).tolist() == expected
