"""A savepoint is a checkpoint copied to a self-contained, relocatable directory."""

from msgspec.structs import replace

from tidegate.state.envelope import decode_document, encode_document
from tidegate.state.errors import RestoreError
from tidegate.state.manifest import Manifest, SubtaskManifest
from tidegate.state.snapshot_files import copy_file
from tidegate.state.storage import Storage

_MANIFEST = "savepoint.json"


def replace_subtask_manifests(manifest: Manifest, subtask_manifests: list[SubtaskManifest]) -> Manifest:
    files = {
        blob.file: manifest.files[blob.file]
        for subtask_manifest in subtask_manifests
        for blob in subtask_manifest.blobs
    }
    return replace(manifest, parts=subtask_manifests, files=files)


def copy_checkpoint(manifest: Manifest, source: Storage, target: Storage, prefix: str) -> Manifest:
    """Copy a checkpoint's files to names that start with `prefix` in `target`, and return the copy's manifest."""
    names = {old: f"{prefix}{number}.mdb" for number, old in enumerate(sorted(manifest.files))}
    for old, new in names.items():
        copy_file(source, old, manifest.files[old], target, new)
    subtask_manifests = [
        replace(subtask_manifest, blobs=[replace(b, file=names[b.file]) for b in subtask_manifest.blobs])
        for subtask_manifest in manifest.parts
    ]
    return replace(manifest, parts=subtask_manifests, files={names[old]: file for old, file in manifest.files.items()})


def write_savepoint(manifest: Manifest, source: Storage, directory: Storage) -> None:
    """The manifest is written last, so a directory that has one is complete."""
    directory.put_if_absent(_MANIFEST, encode_document(copy_checkpoint(manifest, source, directory, "state-")))


def read_savepoint(directory: Storage) -> Manifest:
    try:
        return decode_document(directory.read_bytes(_MANIFEST), Manifest, f"{directory}/{_MANIFEST}")
    except FileNotFoundError, NotADirectoryError:
        raise RestoreError(
            f"{directory} is not a savepoint: it has no {_MANIFEST}. Pass the path that `tidegate savepoint` printed."
        ) from None
