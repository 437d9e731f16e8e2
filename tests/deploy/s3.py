"""moto as the S3 server, with dummy credentials."""

import io
import os
import re
import sys
from contextlib import contextmanager
from uuid import uuid4

import polars as pl

from support.cluster import run_in_background, wait_until


@contextmanager
def run_moto_server(address, directory):
    """Yield the endpoint of a server on a free port."""
    with (log := directory / "moto.log").open("w") as file:
        command = [sys.executable, "-m", "moto.server", "--host", address, "--port", 0]
        with run_in_background(command, stdout=file, stderr=file):
            yield wait_until(lambda: re.search(r"Running on (http://\S+:\d+)", log.read_text()), "moto")[1]


class TestBucket:
    """A new bucket. Sets the AWS environment variables for this process and its children."""

    __test__ = False

    def __init__(self, endpoint, monkeypatch):
        import boto3

        for name in [name for name in os.environ if name.startswith("AWS_") or name.lower().endswith("_proxy")]:
            monkeypatch.delenv(name)
        settings = {"ENDPOINT_URL": endpoint, "REGION": "us-east-1", "EC2_METADATA_DISABLED": "true"}
        for name, value in (settings | {"ACCESS_KEY_ID": "testing", "SECRET_ACCESS_KEY": "testing"}).items():
            monkeypatch.setenv(f"AWS_{name}", value)
        self.name = f"test-{uuid4().hex}"
        self.url = f"s3://{self.name}"
        self._client = boto3.client("s3", "us-east-1", endpoint_url=endpoint, **_CREDENTIALS)
        self._client.create_bucket(Bucket=self.name)

    def put_object(self, key, content):
        self._client.put_object(Bucket=self.name, Key=key, Body=content)

    def get_object(self, key):
        return self._client.get_object(Bucket=self.name, Key=key)["Body"].read()

    def delete_object(self, key):
        self._client.delete_object(Bucket=self.name, Key=key)

    def list_keys(self, prefix=""):
        pages = self._client.get_paginator("list_objects_v2").paginate(Bucket=self.name, Prefix=prefix)
        return [entry["Key"] for page in pages for entry in page.get("Contents", ())]

    def read_rows(self, prefix, read=pl.read_csv):
        parts = [key for key in self.list_keys(prefix) if "/part-" in key]
        return sorted(row for key in parts for row in read(io.BytesIO(self.get_object(key))).rows())


_CREDENTIALS = {"aws_access_key_id": "testing", "aws_secret_access_key": "testing"}
