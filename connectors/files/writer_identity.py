"""Identifies the run, step and writer of an output file from its name, on disk and on an object store."""

import platform
import re
import secrets
import zlib
from collections.abc import Iterable
from pathlib import Path

from tidegate.runtime.errors import DataError
from tidegate.runtime.sink import WriteContext
from tidegate.state.storage import Storage

SUCCESS_MARKER = "_SUCCESS"
HIDDEN_PREFIXES = (".", "_")
_PART_FILE_PATTERN = re.compile(r"part-(?P<run>[0-9a-f]{8})-[0-9a-f]{8}-\d+-\d+-\d+\.[a-z.]+")


class WriterIdentity:
    """The ids of one writer. `run_id` is a prefix of `step_id`, which is a prefix of `writer_id`."""

    def __init__(self, output_directory: object, context: WriteContext) -> None:
        self._output_directory, self._context = output_directory, context
        self.run_id = _hash_name(context.run)
        self.step_id = f"{self.run_id}-{_hash_name(context.step)}"
        self.writer_id = f"{self.step_id}-{context.attempt:03}-{context.subtask}"
        self.metadata_id = f"{self.run_id}-metadata-{_hash_name(context.step)}"
        self._token_key = f"folders/{self.run_id}-{_hash_name(str(output_directory))}"

    def is_step_output(self, path: str) -> bool:
        return f"/part-{self.step_id}-" in path

    def is_earlier_attempt(self, writer_id: str) -> bool:
        """Return whether `writer_id` belongs to an earlier attempt of this step."""
        return writer_id.startswith(f"{self.step_id}-") and int(writer_id.split("-")[2]) < self._context.attempt

    def find_earlier_output(self, paths: Iterable[str], suffix: str) -> list[str]:
        """Return the `paths` written by other runs. Raise for foreign files, or for such output unless `fresh`."""
        earlier_paths = []
        for path in paths:
            part_match = _PART_FILE_PATTERN.fullmatch(name := path.rpartition("/")[2])
            if not part_match and name.endswith(suffix.removeprefix(".raw")) and not name.startswith(HIDDEN_PREFIXES):
                raise DataError(
                    f"The output directory {self._output_directory} contains {name}, which Tidegate did not write, "
                    "so even --fresh will not delete it. Move it, or write to another directory."
                )
            if part_match and part_match["run"] != self.run_id:
                earlier_paths.append(path)
        if earlier_paths and not self._context.fresh:
            raise DataError(
                f"The output directory {self._output_directory} contains the output of an earlier run. "
                "Write to another directory, or replace that output with `tidegate run --fresh SCRIPT` "
                "or job.run(fresh=True)."
            )
        return earlier_paths

    def create_missing_output_error(self, name: str, staging_directory: object) -> DataError:
        return DataError(
            f"Output for {self._output_directory}/{name} was staged in {staging_directory}, and is missing. "
            "If the job first ran in another working directory, run it there. "
            "Otherwise restore that output, or start a new run with --fresh or job.run(fresh=True)."
        )

    def check_shared_filesystem(self, staging_root: Path) -> None:
        """On a cluster, reject a path that is a different directory on each host, using the first writer's token."""
        if not self._context.shared:
            return
        token = Storage(staging_root).get_or_create(f"{self.run_id}-disk/token", secrets.token_hex(8).encode()).decode()
        local_identity = [token, str(self._context.attempt), platform.node()]
        first_token, attempt, host = (
            self._context.shared.get_or_create(self._token_key, " ".join(local_identity).encode())
            .decode()
            .split(" ", 2)
        )
        if first_token != token and (
            attempt == local_identity[1] or host != local_identity[2]
        ):  # Otherwise the token was deleted on this host.
            raise DataError(
                f"The output directory {self._output_directory} is not the same on {host} and on "
                f"{local_identity[2]}, so the output would be split across their disks. "
                "Write to s3://BUCKET/PREFIX, or to a directory that every host mounts."
            )

    def release_filesystem_token(self) -> None:
        if self._context.shared:
            self._context.shared.delete_file(self._token_key)


def is_part_file(path: str) -> bool:
    """Return whether a file sink wrote the file at `path`."""
    return bool(_PART_FILE_PATTERN.fullmatch(path.rpartition("/")[2]))


def _hash_name(text: str) -> str:
    return f"{zlib.crc32(text.encode()):08x}"
