"""The source that reads a job's dead letters, so that they can be replayed after a fix."""

import base64
import io
import pickle
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

import msgspec

from tidegate.runtime.errors import PlanError
from tidegate.runtime.source import Chunk, ReadContext, Reader, Source
from tidegate.state import pickling
from tidegate.state.errors import RestoreError
from tidegate.state.storage_factory import open_storage


class _DeadLetter(msgspec.Struct):
    step: str
    record: str  # As JSON.
    pickled: str | None = None  # In Base64. Absent in 0.1.0, for unparsed input, and for an unpicklable record.


class DeadLetterFileSource(Source[Any]):
    """Has one split for each file that `directory` has when the source is created."""

    def __init__(self, job_name: str, directory: str, step: str | None) -> None:
        self._job_name, self._directory, self._step = job_name, directory, step
        self._file_names = [name for name in open_storage(directory).list_names() if name.endswith(".jsonl")]
        self.classes: set[type] = set()  # Referencing the classes here serializes them with the plan.
        for name in self._file_names:
            for _ in self._iter_records(name, self._load_recording_classes):
                pass

    def describe(self) -> str:
        return f"DeadLetterSource({self._job_name})"

    def splits(self) -> list[str]:
        return self._file_names

    def list_inputs(self) -> dict[str, str]:
        """A committed file never changes. Its version is the step that is read, or empty for all steps."""
        has_records = (name for name in self._file_names if any(True for _ in self._iter_records(name, bytes)))
        return {f"{self._directory}/{name}": self._step or "" for name in has_records}

    def contains_input(self, name: str, version: str) -> bool:
        return not version or self._step in (None, version)

    def open(self, split: str, position: Any, context: ReadContext) -> Reader:
        return _DeadLetterReader(self._iter_records(split, pickling.deserialize_value), position or 0)

    def _iter_records(self, file_name: str, load_record: Callable[[bytes], Any]) -> Iterator[Any]:
        with open_storage(self._directory).get_local_path(file_name).open("rb") as file:
            for letter in map(msgspec.json.Decoder(_DeadLetter).decode, file):
                if self._step in (None, letter.step):
                    yield (
                        load_record(base64.b64decode(letter.pickled))
                        if letter.pickled
                        else msgspec.json.decode(letter.record)
                    )

    def _load_recording_classes(self, pickled: bytes) -> Any:
        try:
            return _ClassRecordingUnpickler(pickled, self.classes).load()
        except (AttributeError, ImportError, RestoreError) as error:
            raise PlanError(
                f"A dead letter of job {self._job_name!r} has a class that this script does not define: {error}. "
                "Define or import it, under its original name, before creating the DeadLetterSource."
            ) from None


class _ClassRecordingUnpickler(pickle.Unpickler):
    def __init__(self, pickled: bytes, classes: set[type]) -> None:
        super().__init__(io.BytesIO(pickled))
        self._classes = classes

    def find_class(self, module: str, name: str) -> Any:
        if isinstance(value := super().find_class(module, name), type):
            self._classes.add(value)
        return value


class _DeadLetterReader(Reader):
    def __init__(self, records: Iterator[Any], position: int) -> None:
        self._records, self._position = islice(records, position, None), position

    def read(self, limit: int) -> Chunk | None:
        records = list(islice(self._records, limit))
        self._position += len(records)
        return Chunk(records) if records else None

    def position(self) -> int:
        return self._position
