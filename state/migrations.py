"""Converts what earlier releases stored, while it is read. No other module knows an earlier format or layout."""

import re
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from tidegate.state import pickling
from tidegate.state.errors import RestoreError
from tidegate.state.layouts import get_layout_version
from tidegate.state.passwords import mask_passwords
from tidegate.state.segments import Segment
from tidegate.state.signatures import StateSignature

type Document = dict[str, Any]
# Receives all segments of one subtask of a step, and the step's signature. Returns the segments that replace them.
type LayoutMigration = Callable[[list[Segment], StateSignature], list[Segment]]


def migrate_document(document: Document, format_version: int) -> Document:
    """Convert a log entry or a savepoint's manifest. Other documents are the same in every format."""
    if format_version == 1:
        manifests = [document] if "parts" in document else [document.get("checkpoint"), document.get("previous")]
        for manifest in filter(None, manifests):
            _migrate_format_1_manifest(manifest)
        if "plan" in document:
            document["has_recorded_inputs"] = False
    return document


def _migrate_format_1_manifest(manifest: Document) -> None:
    for entry in ("definitions", "counters"):  # A step name of format 1 can include a password.
        manifest[entry] = {mask_passwords(step): value for step, value in manifest[entry].items()}
    for part in manifest["parts"]:
        part["step"] = mask_passwords(part["step"])
        for blob in part["blobs"]:
            blob["version"], blob["classes"] = 1, None
    labels = {(part["step"], blob["label"]) for part in manifest["parts"] for blob in part["blobs"]}
    manifest["steps"] = {
        # An empty definition is that of a source, a sink or a stateless step. Its signature matches any other.
        step: {"signature": {"kind": "source"} if (step, "splits") in labels else _parse_definition(definition)}
        for step, definition in manifest.pop("definitions").items()
    }


_FOLD = r"records|records of two inputs|reduce|fold|aggregate function|(?:sum|min|max|min_by|max_by|top)\(.*\)"
_AGGREGATE_START = r"([^,]+?)=(Count|Sum|Min|Max|Mean|CountDistinct|Quantile|First|Last)\("


def _parse_definition(definition: str) -> StateSignature:
    """Format 1 described state in text, without keys, declared states, connector types or the body of expressions."""
    if not definition:
        return {}
    if re.fullmatch(_FOLD, definition):
        return {"kind": "rolling aggregate", "fold": definition}
    if re.fullmatch(r"(keyed|broadcast) state( and broadcast state)?", definition):
        return {"kind": "process", "scope": re.findall(r"keyed|broadcast", definition)}
    if match := re.fullmatch(r"for ever|within (\S+) of (\w+) time", definition):
        return {"kind": "distinct", "within": match[1], "clock": match[2]}
    if match := re.fullmatch(r"between (\S+) and (\S+)", definition):
        return {"kind": "interval join", "interval": list(match.groups())}
    return _parse_window_definition(definition.removesuffix(", on columns"))


def _parse_window_definition(definition: str) -> StateSignature:
    """Parse `WINDOW[ with lateness D]: [TRIGGER, ][EVICTOR, ]FOLD`. A user's `repr` can have ": " in parentheses."""
    prefixes = [definition[: match.start()] for match in re.finditer(": ", definition)]
    window = next((prefix for prefix in prefixes if prefix.count("(") == prefix.count(")")), definition)
    contents = ", " + definition[len(window) + 2 :]
    assigner, _, lateness = window.partition(" with lateness ")
    signature: StateSignature = {"kind": "window", "window": _parse_assigner(assigner), "lateness": lateness or None}
    if matches := list(re.finditer(rf", {_AGGREGATE_START}(.*?)\)(?=, {_AGGREGATE_START}|$)", contents)):
        aggregates = {match[1]: _parse_aggregate(match[2], match[3]) for match in matches}
        signature |= {"fold": "aggregate", "aggregates": aggregates}
    elif matches := list(re.finditer(rf", ({_FOLD})$", contents)):
        signature["fold"] = matches[0][1]
    return signature | {"trigger or evictor": (matches and contents[2 : matches[0].start()]) or None}


def _parse_assigner(text: str) -> StateSignature:
    if not (match := re.fullmatch(r"(Tumbling|Sliding|Session)\(([^,=]+)((?:, \w+=[^,]+)*)\)", text)):
        return {"type": text}
    options = dict.fromkeys(["every", "offset", "tz", "clock"]) | dict(re.findall(r"(\w+)=([^,]+)", match[3]))
    return {"type": match[1], "gap" if match[1] == "Session" else "size": match[2], **options}


def _parse_aggregate(function: str, arguments: str) -> StateSignature:
    field = arguments.rpartition(", ")[0] if function == "Quantile" else arguments
    expression = re.fullmatch(r"expression\((.*)\)", field)
    return {"function": function, "field": {"expression of": expression[1]} if expression else field or None}


def migrate_segments(segments: list[Segment], signature: StateSignature) -> list[Segment]:
    """Convert the stored segments of one subtask of a step to the current layouts."""
    versions = {segment.label: segment.blob_handle.version for segment in segments if segment.blob_handle}
    for label, version in versions.items():
        if version > get_layout_version(label):
            raise RestoreError(
                f"The saved state has version {version} of the layout {label!r}, from a later release. "
                "Upgrade Tidegate to open it."
            )
    for (label, version), migrate in LAYOUT_MIGRATIONS.items():
        if versions.get(label) == version:
            # Without a blob handle, a segment is written again, so the next checkpoint has only the new version.
            segments = [replace(s, blob_handle=None) if s.label == label else s for s in migrate(segments, signature)]
            versions[label] += 1
    return segments


def convert_values(label: str, convert: Callable[[Any, StateSignature], Any]) -> LayoutMigration:
    """Return a migration that replaces each pickled `label` value by `convert(value, signature)` when it is read."""

    def read_converted(segment: Segment, signature: StateSignature) -> bytes:
        return pickling.serialize_value(convert(segment.load_value(), signature))

    return lambda segments, signature: [
        Segment(label, partial(read_converted, segment, signature)) if segment.label == label else segment
        for segment in segments
    ]


# By label and the version that the migration reads. They run in this order, and each yields the next version.
LAYOUT_MIGRATIONS: dict[tuple[str, int], LayoutMigration] = {}
