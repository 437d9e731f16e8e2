"""Rewrites JSON arrays and indented objects as JSON Lines, in blocks of any size."""

import re

import numpy as np

from tidegate.runtime.errors import DataError

_DOCUMENT_START = re.compile(rb"\s*(?:\{[ \t\r]*\n|\[\s*(?:[{\]]|\Z))")
_IS_STRUCTURAL = np.isin(np.arange(256), list(b'"[]{},'))


def is_json_document(head: bytes) -> bool:
    """Return whether `head` starts an array of objects or an indented object, and so is not JSON Lines."""
    return bool(_DOCUMENT_START.match(head))


class JsonDocumentSplitter:
    """Puts each top-level object, and each element of a top-level array, on one line. It validates only the nesting.

    >>> splitter = JsonDocumentSplitter("a.json")
    >>> splitter.split_records(b'[{"a": "],', False) + splitter.split_records(b'"},{"a": [1, 2]}]', True)
    b' {"a": "],"}\\n{"a": [1, 2]}\\n'
    """

    def __init__(self, origin: str) -> None:
        self._origin = origin
        self._depth, self._is_in_array, self._is_in_string, self._is_escaped = 0, False, False, False

    def split_records(self, block: bytes, is_final: bool) -> bytes:
        masked = (b"\\" * self._is_escaped + block).replace(b"\\\\", b"__").replace(b'\\"', b"__")
        data = np.frombuffer(masked, np.uint8)[int(self._is_escaped) :]
        self._is_escaped = masked.endswith(b"\\")
        offsets = np.flatnonzero(_IS_STRUCTURAL[data])
        is_quote = data[offsets] == ord('"')
        is_in_string = np.logical_xor.accumulate(np.append(self._is_in_string, is_quote))
        offsets = offsets[~(is_quote | is_in_string[1:])]
        tokens = data[offsets]
        is_comma, is_opener = tokens == ord(","), (tokens == ord("[")) | (tokens == ord("{"))
        is_closer = ~(is_comma | is_opener)
        depths = np.cumsum(np.append(self._depth, is_opener.astype(np.int64) - is_closer))
        starts_value = is_opener & (depths[1:] == 1)
        is_array = np.append(self._is_in_array, tokens[starts_value] == ord("["))
        is_in_array, ends_value = is_array[np.cumsum(starts_value)], is_closer & (depths[1:] == 0)
        self._depth, self._is_in_array, self._is_in_string = int(depths[-1]), bool(is_array[-1]), bool(is_in_string[-1])
        if depths.min() < 0 or (is_final and (self._depth or self._is_in_string)):
            raise DataError(
                f"{self._origin} is truncated, or has an unbalanced bracket or quote. Fix or copy it again."
            )
        # Like a newline, a tab is whitespace outside a string and invalid inside one.
        lines = np.frombuffer(block.replace(b"\n", b"\t"), np.uint8).copy()
        lines[offsets[is_in_array & starts_value]] = ord(" ")
        lines[offsets[is_in_array & (ends_value | (is_comma & (depths[1:] == 1)))]] = ord("\n")
        return np.insert(lines, offsets[~is_in_array & ends_value] + 1, ord("\n")).tobytes()
