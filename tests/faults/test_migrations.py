"""Layout migrations run once, on restore, and a layout from a later release is refused."""

import pytest

from tidegate.state.errors import RestoreError
from tidegate.state.layouts import LAYOUT_VERSIONS
from tidegate.state.manifest import Manifest
from tidegate.state.migrations import LAYOUT_MIGRATIONS, convert_values
from tidegate.state.segments import Segment, SubtaskState
from tidegate.state.snapshots import SnapshotStore
from tidegate.state.storage import Storage


def write_checkpoint(store, name, segments):
    snapshot = store.write_snapshot(name, [("step", SubtaskState(0, segments))])
    return Manifest(1, "run", 1, 1, {}, snapshot.subtask_manifests, snapshot.files, {})


def restore_segments(storage, manifest):
    store = SnapshotStore(storage, 0, 1, manifest)
    return store, store.get_restored_state("step", keyed=False).subtask_states[0].segments


def test_every_earlier_layout_version_has_a_migration():
    expected = {(label, version) for label, current in LAYOUT_VERSIONS.items() for version in range(1, current)}
    assert LAYOUT_MIGRATIONS.keys() == expected


def test_migrations_run_in_order_and_only_once(tmp_path, monkeypatch):
    storage, segments = Storage(tmp_path), [Segment.from_value("total", 1), Segment.from_value("other", 1)]
    manifest = write_checkpoint(SnapshotStore(storage, 0, 1, None), "first", segments)
    monkeypatch.setitem(LAYOUT_VERSIONS, "total", 3)
    monkeypatch.setitem(LAYOUT_MIGRATIONS, ("total", 1), convert_values("total", lambda value, _: value + 1))
    monkeypatch.setitem(LAYOUT_MIGRATIONS, ("total", 2), convert_values("total", lambda value, _: value * 10))

    for name in ("second", "third"):
        store, segments = restore_segments(storage, manifest)
        assert [segment.load_value() for segment in segments] == [20, 1]
        manifest = write_checkpoint(store, name, segments)


def test_later_layout_version_is_refused(tmp_path, monkeypatch):
    monkeypatch.setitem(LAYOUT_VERSIONS, "total", 2)
    storage = Storage(tmp_path)
    manifest = write_checkpoint(SnapshotStore(storage, 0, 1, None), "first", [Segment.from_value("total", 1)])
    monkeypatch.undo()

    with pytest.raises(RestoreError, match="Upgrade Tidegate"):
        restore_segments(storage, manifest)
