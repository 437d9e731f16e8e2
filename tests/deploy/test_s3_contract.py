"""S3 responses that moto does not produce, from a loopback server."""

import os
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from deploy.conftest import require_modules
from tidegate.state import s3_client
from tidegate.state.errors import TidegateError

MODIFIED = "<LastModified>2026-01-01T00:00:00Z</LastModified>"
LISTING = f"<ListBucketResult><Contents><Key>in/x//b.csv</Key><Size>1</Size>{MODIFIED}</Contents></ListBucketResult>"


class Handler(BaseHTTPRequestHandler):
    def send_body(self, status, body="", **headers):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.send_response(status)
        for name, value in {"Content-Length": len(body), "ETag": "1", **headers}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body.encode())

    def do_PUT(self):
        time.sleep(self.server.upload_seconds)
        if self.path in self.server.conflicting_paths:
            self.server.conflicting_paths.remove(self.path)
            self.send_body(409)
            return
        is_refused = self.path in self.server.paths and not self.server.overwrites
        self.server.paths.add(self.path)
        self.send_body(412 if is_refused else 200)

    def do_HEAD(self):
        status = 200 if self.path in self.server.paths else 404
        self.send_body(status, **{"Last-Modified": "Thu, 01 Jan 2026 00:00:00 GMT"})

    def do_GET(self):
        self.send_body(200, LISTING)

    def do_POST(self):
        self.send_body(200, "<DeleteResult><Deleted><Key>probe</Key></Deleted></DeleteResult>")

    do_DELETE = do_POST


@pytest.fixture
def server(monkeypatch):
    require_modules("obstore")
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.paths, server.conflicting_paths, server.overwrites, server.upload_seconds = set(), set(), False, 0
        endpoint = f"http://127.0.0.1:{server.server_port}"
        settings = {"ENDPOINT_URL": endpoint, "METADATA_ENDPOINT": endpoint, "REGION": "test"}
        for name, value in (settings | {"ACCESS_KEY_ID": "dummy", "SECRET_ACCESS_KEY": "dummy"}).items():
            monkeypatch.setenv(f"AWS_{name}", value)
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def test_conditional_write_is_retried_after_conflict(server):
    server.conflicting_paths.add("/bucket/log/1")
    assert [s3_client.put_if_absent("s3://bucket/log/1", b"x") for _ in range(2)] == [True, False]


def test_server_that_ignores_conditions_is_refused(server):
    server.overwrites = True
    with pytest.raises(OSError, match="ignores If-None-Match"):
        s3_client.put_if_absent("s3://bucket/log/1", b"x")
    assert "/bucket/log/1" not in server.paths


def test_key_with_empty_segment_is_named(server):
    with pytest.raises(TidegateError, match=r"'in/x//b.csv'.*Rename"):
        s3_client.list_objects("s3://bucket/in")


def test_large_upload_outlasts_read_timeout(server, monkeypatch):
    monkeypatch.setenv("AWS_READ_TIMEOUT", "50ms")
    server.upload_seconds = 0.3
    s3_client.write_object("s3://bucket/large", bytes(2 << 20))
    assert "/bucket/large" in server.paths


def test_profile_without_keys_is_refused_before_a_client_exists(server, monkeypatch):
    monkeypatch.setattr("obstore.store.S3Store", None)
    with pytest.raises(PermissionError, match="AWS_PROFILE"):
        s3_client._get_store("bucket", (("AWS_PROFILE", "work"),), False)
