"""Writes a worker's segments to snapshot files, and reads them back on restore."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from tidegate.state.key_groups import KEY_GROUP_COUNT
from tidegate.state.layouts import get_layout_version
from tidegate.state.manifest import BlobHandle, FileChecksum, Manifest, SubtaskManifest
from tidegate.state.migrations import migrate_segments
from tidegate.state.segments import RestoredState, Segment, SubtaskState
from tidegate.state.snapshot_files import fetch_verified_file, read_blob, write_snapshot_file
from tidegate.state.storage import Storage
from tidegate.state.stored_values import find_class_layout


@dataclass
class Snapshot:
    """One worker's stored contribution to a checkpoint."""

    subtask_manifests: list[SubtaskManifest]
    files: dict[str, FileChecksum]
    written_blobs: dict[Segment, BlobHandle]


class SnapshotStore:
    def __init__(self, storage: Storage, subtask: int, parallelism: int, restored: Manifest | None) -> None:
        self._storage, self._subtask, self._parallelism, self._restored_manifest = (
            storage,
            subtask,
            parallelism,
            restored,
        )
        self._files = dict(restored.files) if restored else {}  # Files of the last completed checkpoint.
        self._verified_paths: dict[str, Path] = {}

    def get_restored_state(self, step: str, *, keyed: bool) -> RestoredState | None:
        """Return the state to restore for `step`. Segments are read lazily."""
        if not self._restored_manifest or not (
            subtask_manifests := [
                subtask_manifest for subtask_manifest in self._restored_manifest.parts if subtask_manifest.step == step
            ]
        ):
            return None
        old_parallelism = self._restored_manifest.parallelism
        if keyed:
            first, end = (-(-n * KEY_GROUP_COUNT // self._parallelism) for n in (self._subtask, self._subtask + 1))
            old_subtasks = range(
                first * old_parallelism // KEY_GROUP_COUNT, (end - 1) * old_parallelism // KEY_GROUP_COUNT + 1
            )
            subtask_manifests = [
                subtask_manifest for subtask_manifest in subtask_manifests if subtask_manifest.subtask in old_subtasks
            ]
        signature = description.signature if (description := self._restored_manifest.steps.get(step)) else {}
        subtask_states = [
            SubtaskState(part.watermark, migrate_segments(list(map(self._build_segment, part.blobs)), signature))
            for part in subtask_manifests
        ]
        is_outdated = any(_has_outdated_classes(blob) for part in subtask_manifests for blob in part.blobs)
        return RestoredState(
            subtask_states,
            self._subtask,
            self._parallelism,
            is_outdated or old_parallelism != self._parallelism,
            signature,
        )

    def _build_segment(self, blob: BlobHandle) -> Segment:
        return Segment(blob.label, partial(self._read_blob, blob), blob, blob.classes or {})

    def _read_blob(self, blob: BlobHandle) -> bytes:
        # A cached file may be evicted.
        if blob.file not in self._verified_paths or not self._verified_paths[blob.file].exists():
            self._verified_paths[blob.file] = fetch_verified_file(self._storage, blob.file, self._files[blob.file])
        return read_blob(self._verified_paths[blob.file], blob.key)

    def write_snapshot(self, name: str, subtask_states: list[tuple[str, SubtaskState]]) -> Snapshot:
        """Store the segments that are in no completed checkpoint. May run on a background thread."""
        segments = [segment for _, subtask_state in subtask_states for segment in subtask_state.segments]
        live_bytes = Counter[str]()
        for segment in segments:
            if segment.blob_handle:
                live_bytes[segment.blob_handle.file] += segment.blob_handle.size
        # Segments of a file that is less than half live are rewritten, which bounds disk use to twice the state size.
        files = {file: self._files[file] for file, size in live_bytes.items() if 2 * size >= self._files[file].size}
        segments_to_write = [
            segment for segment in segments if not segment.blob_handle or segment.blob_handle.file not in files
        ]
        written: dict[Segment, BlobHandle] = {}

        def iter_blobs() -> Iterator[bytes]:
            for key, segment in enumerate(segments_to_write):
                content = segment.read()
                version = get_layout_version(segment.label)
                written[segment] = BlobHandle(
                    segment.label, name, key, len(content), version, segment.classes, segment.input_fields
                )
                yield content

        if segments_to_write:
            files[name] = write_snapshot_file(self._storage, name, iter_blobs())
        subtask_manifests = [
            SubtaskManifest(
                step,
                self._subtask,
                subtask_state.watermark,
                [blob for s in subtask_state.segments if (blob := written.get(s, s.blob_handle))],
            )
            for step, subtask_state in subtask_states
        ]
        return Snapshot(subtask_manifests, files, written)

    def confirm_checkpoint(self, snapshot: Snapshot) -> None:
        """Called when the checkpoint of `snapshot` completes. Never reuse an aborted snapshot: its file is deleted."""
        self._files = snapshot.files
        self._verified_paths = {name: path for name, path in self._verified_paths.items() if name in snapshot.files}
        for segment, blob in snapshot.written_blobs.items():
            segment.blob_handle, segment.read = blob, partial(self._read_blob, blob)


def _has_outdated_classes(blob: BlobHandle) -> bool:
    """Such a blob is not reused, so that the next checkpoint has objects with the current fields."""
    return blob.classes is None or any(
        (layout := find_class_layout(name)) and layout.fields != saved.fields for name, saved in blob.classes.items()
    )
