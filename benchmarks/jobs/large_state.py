"""Stores a blob per key, and emits its checksum on the key's second record. Arguments: KEYS BLOBS_FILE OUT_DIR"""

import sys
import zlib
from pathlib import Path

import numpy as np
import polars as pl

import tidegate as tg

key_count, blobs, out_dir = int(sys.argv[1]), Path(sys.argv[2]).read_bytes(), sys.argv[3]
BLOB_SIZE = 4000


class KeySource(tg.Source):
    """Emits every key twice. Each of the two splits emits two random permutations of its half of the keys."""

    tabular = True

    def splits(self):
        return ["0", "1"]

    def open(self, split, position, context):
        return KeyReader(int(split), position or 0)


class KeyReader(tg.Reader):
    def __init__(self, split, offset):
        split_keys, rng = np.arange(split, key_count, 2), np.random.default_rng(split)
        self.order, self.offset = np.concatenate([rng.permutation(split_keys), rng.permutation(split_keys)]), offset

    def read(self, limit):
        chunk_keys = self.order[self.offset : self.offset + limit]
        self.offset += len(chunk_keys)
        return tg.Chunk(pl.DataFrame({"key": chunk_keys})) if len(chunk_keys) else None

    def position(self):
        return self.offset


def record_visit(record, ctx, state=tg.ValueState((0, None))):
    visits, blob = state.value()
    state.update((visits + 1, blob or blobs[record.key : record.key + BLOB_SIZE]))
    return [{"key": record.key, "visits": visits + 1, "crc": zlib.crc32(blob)}] if blob else None


job = tg.Job("large_state", parallelism=2)
job.read(KeySource()).key_by("key").process(record_visit).name("visit").write(tg.CsvSink(out_dir))
job.run()
