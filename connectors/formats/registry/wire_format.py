"""Confluent's wire format: byte 0 and a 32-bit schema id, or byte 1 and a 16-byte GUID, and then the payload."""

from uuid import UUID

import numpy as np

from tidegate.connectors.formats.payloads import Offsets, Payloads

_ID_PREFIX_BYTES, _GUID_PREFIX_BYTES = 5, 17
_NO_PREFIX_MESSAGE = (
    "The message does not start with a schema id, as in Confluent's wire format. "
    "If its producer uses no schema registry, omit registry=."
)

type PayloadGroup = tuple[int | str, Offsets, Payloads]  # A schema id or GUID, message indices, and their payloads.


def encode_prefix(schema_id: int) -> bytes:
    return b"\0" + schema_id.to_bytes(4)


def group_by_schema(messages: Payloads) -> tuple[list[PayloadGroup], dict[int, str]]:
    """Return the groups of messages with the same schema, and an error for each message that names none."""
    data = np.frombuffer(messages.data, np.uint8)
    indices = np.flatnonzero(messages.ends - messages.starts >= _ID_PREFIX_BYTES)
    indices = indices[data[messages.starts[indices]] == 0]
    groups: list[tuple[int | str, Offsets]] = []
    if len(indices):
        ids = np.ndarray(len(data) - 4, ">u4", data, offset=1, strides=1)[messages.starts[indices]]
        if len(indices) == len(messages) and ids.min() == ids.max():
            return [(int(ids[0]), indices, messages.take_rows(slice(None), _ID_PREFIX_BYTES))], {}
        order = np.argsort(ids, kind="stable")
        for rows in np.split(order, np.flatnonzero(np.diff(ids[order])) + 1):
            groups.append((int(ids[rows[0]]), indices[rows]))
    result = [(schema_id, rows, messages.take_rows(rows, _ID_PREFIX_BYTES)) for schema_id, rows in groups]
    if len(indices) == len(messages):
        return result, {}
    errors, indices_by_guid = {}, dict[bytes, list[int]]()
    other_indices = np.setdiff1d(np.arange(len(messages)), indices)
    for index, message in zip(other_indices.tolist(), messages.take_rows(other_indices).to_list()):
        if len(message) >= _GUID_PREFIX_BYTES and message[0] == 1:
            indices_by_guid.setdefault(message[1:_GUID_PREFIX_BYTES], []).append(index)
        else:
            errors[index] = _NO_PREFIX_MESSAGE
    for guid, guid_indices in indices_by_guid.items():
        rows = np.array(guid_indices)
        result.append((str(UUID(bytes=guid)), rows, messages.take_rows(rows, _GUID_PREFIX_BYTES)))
    return result, errors
