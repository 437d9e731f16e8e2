"""Writes `format_2/` with the installed Tidegate, from the jobs and the input of `format_1_full/`.

    PYTHONPATH=tests python tests/faults/write_format_2_fixture.py [JOB_NAME...]

Run it again after a layout changes, until format 2 is released. From then on, never replace the stored fixture.
"""

import os
import shutil
import sys

from faults.format_1_environments import FileEnvironment, KafkaEnvironment, LiveEnvironment, PostgresEnvironment
from faults.write_format_1_fixtures import (
    SOURCE_DIRECTORY,
    WORK_DIRECTORY,
    create_interpreter,
    create_job_directory,
    write_checkpoint_and_savepoint,
)


def write_fixture(*job_names):
    os.environ.pop("PYTHONPATH", None)  # A stored plan would have this path.
    WORK_DIRECTORY.mkdir()
    try:
        interpreter = create_interpreter()
        for environment_class in FileEnvironment, LiveEnvironment, KafkaEnvironment, PostgresEnvironment:
            if job_names and environment_class.job_name not in job_names:
                continue
            (target := SOURCE_DIRECTORY / "format_2" / environment_class.job_name).mkdir(parents=True, exist_ok=True)
            with environment_class(
                create_job_directory(SOURCE_DIRECTORY / "format_1_full"), interpreter
            ) as environment:
                write_checkpoint_and_savepoint(environment, target)
    finally:
        shutil.rmtree(WORK_DIRECTORY)


if __name__ == "__main__":
    write_fixture(*sys.argv[1:])
