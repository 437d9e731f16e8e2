"""Batch serialization. Snapshots also use this encoding, so it is part of the stored format."""

import io
from collections.abc import Sequence
from itertools import starmap
from typing import Any

import msgspec
import numpy as np
import polars as pl
from msgspec.structs import astuple

from tidegate.runtime.batch import Batch, IntArray, WatermarkUpdates
from tidegate.runtime.errors import DataError, truncate_repr
from tidegate.runtime.rows import Records, Row, get_row_type, to_rows
from tidegate.state import pickling


def encode_frame(frame: pl.DataFrame) -> bytes:
    file = io.BytesIO()
    # For a nested string view, Polars writes the whole buffer that a slice shares with its parent frame.
    has_nested_column = any(dtype.is_nested() for dtype in frame.dtypes)
    if any(isinstance(dtype, pl.List) and not dtype.inner.is_numeric() for dtype in frame.dtypes):
        frame = frame[np.arange(len(frame))]  # Otherwise the items of the entire parent frame would be converted.
    frame.write_ipc_stream(file, compat_level=pl.CompatLevel.oldest() if has_nested_column else pl.CompatLevel.newest())
    return file.getvalue()


def decode_frame(content: bytes) -> pl.DataFrame:
    return pl.read_ipc_stream(content)


def encode_records(records: Records) -> tuple[str, bytes]:
    """Return the name of the chosen encoding, and the encoded `records`."""
    if isinstance(records, pl.DataFrame) and records.width:
        return "frame", encode_frame(records)
    if isinstance(records, pl.DataFrame):
        return "rows", pickling.serialize_value(((), [()] * len(records)))
    try:
        if isinstance(records, list) and records and isinstance(records[0], Row) and len(set(map(type, records))) == 1:
            return "rows", pickling.serialize_value((records[0].keys(), list(map(astuple, records))))
        return "objects", pickling.serialize_value(records)
    except Exception as error:
        raise DataError(
            f"Records such as {truncate_repr(to_rows(records[:1])[0])} cannot be pickled, "
            f"so they cannot be sent between workers: {error}"
        ) from None


def decode_records(encoding: str, content: bytes) -> Records:
    if encoding == "frame":
        return decode_frame(content)
    values: Any = pickling.deserialize_value(content)
    return list(starmap(get_row_type(tuple(values[0])), values[1])) if encoding == "rows" else values


def encode_batch(batch: Batch) -> list[bytes]:
    encoding, records = encode_records(batch.records)
    key_encoding, keys = (None, b"") if batch.keys is None else encode_records(batch.keys)
    arrays = [batch.timestamps, batch.record_watermarks, *batch.watermark_updates]
    arrays += [batch.timestamp_nanos, batch.sequence_numbers, batch.weights]  # Stored batches may lack these.
    present = [array is not None for array in arrays]
    header = msgspec.msgpack.encode(
        (encoding, key_encoding, present, batch.time_representation, batch.split_id, batch.is_preaggregated)
    )
    return [
        header,
        records,
        keys,
        *(b"" if array is None else array.astype("<i8", copy=False).tobytes() for array in arrays),
    ]


def decode_batch(parts: Sequence[bytes]) -> Batch:
    encoding, key_encoding, present, time_representation, split_id, is_preaggregated = msgspec.msgpack.decode(parts[0])
    arrays: list[Any] = [
        _decode_int_array(part) if is_present else None for part, is_present in zip(parts[3:], present)
    ]
    keys = decode_records(key_encoding, parts[2]) if key_encoding else None
    records = decode_records(encoding, parts[1])
    return Batch(
        records,
        arrays[0],
        arrays[1],
        WatermarkUpdates(arrays[2], arrays[3]),
        keys,
        time_representation,
        split_id,
        is_preaggregated=is_preaggregated,
        **dict(zip(("timestamp_nanos", "sequence_numbers", "weights"), arrays[4:])),
    )


def _decode_int_array(content: bytes) -> IntArray:
    return np.frombuffer(content, "<i8")
