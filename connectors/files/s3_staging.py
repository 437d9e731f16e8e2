"""Two-phase commit for a file sink on an object store, which supports neither append nor rename.

A file is written to the worker's disk. At each checkpoint, its new bytes are uploaded to the staging prefix as a
fragment, so any host can reassemble it. A commit uploads the complete file atomically under its final name, then writes
a commit marker with the transaction's sequence number. The marker distinguishes a published file from a lost one.
"""

from contextlib import suppress
from pathlib import Path

from tidegate.connectors.files.staging import FileConverter, Transaction
from tidegate.connectors.files.writer_identity import SUCCESS_MARKER, WriterIdentity
from tidegate.runtime.sink import WriteContext
from tidegate.state import s3_client
from tidegate.state.local_directories import allocate_temporary_path
from tidegate.state.s3_client import ObjectStat, transfer_executor
from tidegate.state.s3_storage import S3Storage
from tidegate.state.storage import Storage


class S3Staging:
    """Stages and commits one writer's files under an S3 prefix. Has the same interface as `LocalStaging`."""

    def __init__(self, output_directory: str, context: WriteContext, convert: FileConverter | None) -> None:
        self._output_directory, self._convert = s3_client.validate_url(output_directory), convert
        self._identity = WriterIdentity(output_directory, context)
        self.writer_id = self._identity.writer_id
        parent, _, name = output_directory.rpartition("/")
        self._staging_root = f"{output_directory}/.tidegate" if parent == "s3:/" else f"{parent}/.{name}.tidegate"
        self._local_directory = allocate_temporary_path()
        self._local_directory.mkdir()
        self._uploaded_bytes: dict[Path, int] = {}  # The prefix of each file that has been uploaded as fragments.

    def create_file(self, file_number: int) -> Path:
        (path := self._local_directory / str(file_number)).touch()
        self._uploaded_bytes[path] = 0
        return path

    def persist_files(self, paths: list[Path]) -> None:
        list(transfer_executor.map(self._upload_fragment, paths))

    def _upload_fragment(self, path: Path) -> None:
        start = self._uploaded_bytes[path]
        with path.open("rb") as file:
            file.seek(start)
            s3_client.write_object(
                f"{self._staging_root}/{self.writer_id}/{path.name}.{start}", file.read() if start else path
            )
        self._uploaded_bytes[path] = path.stat().st_size

    def commit_transaction(self, transaction: Transaction) -> None:
        writer_id, sequence_number, files = transaction
        staging_directory = f"{self._staging_root}/{writer_id}"
        staged: dict[
            str, dict[int, ObjectStat]
        ] = {}  # Each file's fragments by offset, and markers by sequence number.
        for object_stat in s3_client.list_objects(staging_directory):
            stem, _, suffix = object_stat.url.rpartition("/")[2].partition(".")
            staged.setdefault(stem, {})[int(suffix)] = object_stat
        commit_markers = staged.get("committed", {})
        obsolete_objects = [
            fragment for file_number, *_ in files for fragment in staged.get(str(file_number), {}).values()
        ]
        if max(commit_markers, default=-1) < sequence_number:
            uploads = {}
            for file_number, name, length, _ in files:
                fragments = [
                    fragment for start, fragment in sorted(staged.get(str(file_number), {}).items()) if start < length
                ]
                if sum(fragment.size for fragment in fragments) == length:
                    local_path = self._local_directory / str(file_number) if writer_id == self.writer_id else None
                    uploads[f"{self._output_directory}/{name}"] = self._assemble_file(local_path, fragments, length)
                elif not _object_exists(f"{self._output_directory}/{name}"):
                    raise self._identity.create_missing_output_error(name, staging_directory)
            list(transfer_executor.map(s3_client.write_object, uploads, uploads.values()))
            s3_client.write_object(f"{staging_directory}/committed.{sequence_number}", b"")
            obsolete_objects += commit_markers.values()
            for path in uploads.values():
                path.unlink()
        s3_client.delete_objects([object_stat.url for object_stat in obsolete_objects])

    def _assemble_file(self, local_path: Path | None, fragments: list[ObjectStat], length: int) -> Path:
        if assembled_path := local_path:
            del self._uploaded_bytes[assembled_path]
        else:
            with (assembled_path := allocate_temporary_path()).open("wb") as file:
                file.writelines(
                    transfer_executor.map(s3_client.read_object, (fragment.url for fragment in fragments), buffersize=8)
                )
        if not self._convert:
            return assembled_path
        self._convert(assembled_path, length, final_path := allocate_temporary_path())
        assembled_path.unlink()
        return final_path

    def discard_earlier_attempts(self, restored: list[Transaction]) -> None:
        restored_writer_ids = {writer_id for writer_id, _, _ in restored}
        s3_client.delete_objects(
            [
                url
                for writer_id, url in self._list_staged_objects()
                if self._identity.is_earlier_attempt(writer_id)
                and not (writer_id in restored_writer_ids and "/committed." in url)
            ]
        )

    def prepare_output_directory(self, suffix: str) -> None:
        paths = (
            object_stat.url.removeprefix(f"{self._output_directory}/")
            for object_stat in s3_client.list_objects(self._output_directory)
        )
        output_paths = (path for path in paths if all("=" in directory for directory in path.split("/")[:-1]))
        earlier_urls = [
            f"{self._output_directory}/{path}" for path in self._identity.find_earlier_output(output_paths, suffix)
        ]
        self.delete_success_marker()
        s3_client.delete_objects(
            earlier_urls
            + [url for writer_id, url in self._list_staged_objects() if not writer_id.startswith(self._identity.run_id)]
        )

    def open_metadata_storage(self) -> Storage:
        return S3Storage(f"{self._staging_root}/{self._identity.metadata_id}")

    def get_published_path(self, name: str) -> str:
        return f"{self._output_directory}/{name}"

    def list_published_files(self) -> list[str]:
        urls = (object_stat.url for object_stat in s3_client.list_objects(self._output_directory))
        return sorted(filter(self._identity.is_step_output, urls))

    def replace_file(self, url: str, content: bytes) -> None:
        if _object_exists(url):
            s3_client.write_object(url, content)

    def delete_success_marker(self) -> None:
        s3_client.delete_objects([f"{self._output_directory}/{SUCCESS_MARKER}"])

    def write_success_marker(self) -> None:
        s3_client.write_object(f"{self._output_directory}/{SUCCESS_MARKER}", b"")

    def close(self, finished: bool) -> None:
        if finished:
            s3_client.delete_objects(
                [url for writer_id, url in self._list_staged_objects() if writer_id.startswith(self._identity.run_id)]
            )

    def _list_staged_objects(self) -> list[tuple[str, str]]:
        """Return the writer id and the URL of every fragment and commit marker."""
        return [
            (object_stat.url.split("/")[-2], object_stat.url)
            for object_stat in s3_client.list_objects(self._staging_root)
        ]


def _object_exists(url: str) -> bool:
    with suppress(FileNotFoundError):
        return bool(s3_client.stat_object(url))
    return False
