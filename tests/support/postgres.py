"""A PostgreSQL server in a temporary directory, listening on a Unix socket in that directory."""

import os
import shutil
import subprocess
import tempfile
from pathlib import Path


def find_binaries():
    on_path = shutil.which("initdb")
    debian = sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"))
    return Path(on_path).resolve().parent if on_path else debian[-1].parent if debian else None


class Postgres:
    """A server with default settings. Only the role `guarded` requires a password."""

    def __enter__(self):
        self.directory = Path(tempfile.mkdtemp(prefix="tidegate-pg-"))
        self.url = f"postgresql://tester@/postgres?host={self.directory}&port=5432"
        self._user = "nobody" if os.geteuid() == 0 else None  # PostgreSQL refuses to run as root.
        if self._user:
            shutil.chown(self.directory, self._user)
        self._run_program("initdb", "--username=tester", "--encoding=UTF8", "--no-locale", "--no-sync")
        (self.directory / "data/pg_hba.conf").write_text("local all guarded scram-sha-256\nlocal all all trust\n")
        self._is_running = False
        self.start()
        return self

    def __exit__(self, *error):
        self.stop_immediately()
        shutil.rmtree(self.directory)

    def start(self):
        if not self._is_running:
            self._run_program("pg_ctl", "start", "--wait", "--log=log", f"--options=-h '' -p 5432 -k {self.directory}")
        self._is_running = True

    def stop_immediately(self):
        if self._is_running:
            self._run_program("pg_ctl", "stop", "--wait", "--mode=immediate")
        self._is_running = False

    def execute_sql(self, statement, parameters=None):
        import psycopg

        with psycopg.connect(self.url, autocommit=True) as connection:
            cursor = connection.execute(statement, parameters)
            return cursor.fetchall() if cursor.description else None

    def _run_program(self, program, *arguments):
        command = [find_binaries() / program, "-D", self.directory / "data", *arguments]
        result = subprocess.run(command, user=self._user, cwd=self.directory, capture_output=True, text=True)
        assert result.returncode == 0, result.stdout + result.stderr
