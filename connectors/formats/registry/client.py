"""A client of the REST API of Confluent's Schema Registry, which other registries also implement."""

import base64
import json
import re
import time
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, NamedTuple
from urllib.parse import quote, unquote, urlsplit

from tidegate.runtime.env import Env, resolve_setting
from tidegate.runtime.errors import DataError, Outage, PlanError

TIMEOUT_SECONDS = 10.0
_MAX_RESPONSE_BYTES = 16 << 20
_MISSING_ID_TTL_SECONDS = 10.0  # A run of malformed messages with one id costs one request in this time.
_NOT_FOUND_CODES = (40401, 40402, 40403)  # Subject, version and schema.
_BASE64_PATTERN = re.compile("[A-Za-z0-9+/=]*")
_CONTENT_TYPE = "application/vnd.schemaregistry.v1+json"


@dataclass(frozen=True)
class SchemaRegistry:
    """The address of a schema registry, with HTTP basic authentication or a bearer `token`.

    Any value may be a `tg.Env`. `ca_file` is a PEM file with the certificates to trust, on each worker.
    """

    url: str | Env = field(repr=False)
    _: KW_ONLY
    username: str | Env | None = None
    password: str | Env | None = field(default=None, repr=False)
    token: str | Env | None = field(default=None, repr=False)
    ca_file: str | Env | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.url, Env):
            _check_url(self.url)
        if (self.username is None) != (self.password is None) or (self.username and self.token):
            raise PlanError("SchemaRegistry takes either both username= and password=, or token=.")


type RegistryLike = str | Env | SchemaRegistry


class Schema(NamedTuple):
    type: str  # "AVRO", "PROTOBUF" or "JSON".
    text: str  # For Protobuf, a FileDescriptorProto in Base64, or .proto text.
    references: tuple[tuple[str, str], ...] = ()  # The name and text of every dependency, each after its own.


class IncompatibleSchemaError(DataError):
    """The registry refused a new version of a subject."""


def is_base64(text: str) -> bool:
    return _BASE64_PATTERN.fullmatch(text) is not None


def _check_url(url: object) -> None:
    if not (isinstance(url, str) and url.lower().startswith(("http://", "https://"))):
        raise PlanError('registry must be a URL such as "http://registry:8081", a tg.Env or a tg.SchemaRegistry.')


class RegistryClient:
    def __init__(self, registry: SchemaRegistry, schema_type: str) -> None:
        _check_url(url := resolve_setting(registry.url).strip())
        parts = urlsplit(url)
        self.url = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path.rstrip('/')}"
        self._schema_type, self._ca_file = schema_type, resolve_setting(registry.ca_file)
        username = resolve_setting(registry.username) or unquote(parts.username or "")
        password = resolve_setting(registry.password) or unquote(parts.password or "")
        credentials = base64.b64encode(f"{username}:{password}".encode()).decode()
        token = (resolve_setting(registry.token) or "").strip()
        self._authorization = f"Bearer {token}" if token else f"Basic {credentials}" if username else None
        self._schemas: dict[str, Schema] = {}
        self._missing_paths: set[str] = set()
        self._missing_paths_expiry = 0.0

    def get_schema(self, schema_id: int | str) -> Schema | None:
        """Return the schema with an integer id or a GUID, or None if the registry has none."""
        path = f"/schemas/{'ids' if isinstance(schema_id, int) else 'guids'}/{schema_id}"
        if time.monotonic() > self._missing_paths_expiry:
            self._missing_paths, self._missing_paths_expiry = set(), time.monotonic() + _MISSING_ID_TTL_SECONDS
        if path not in self._schemas and path not in self._missing_paths:
            if response := self._fetch_schema(path):
                self._schemas[path] = self._build_schema(response)
            else:
                self._missing_paths.add(path)
        return self._schemas.get(path)

    def fetch_latest(self, subject: str) -> tuple[int, Schema] | None:
        """Return the id and schema of the latest version of `subject`, or None if it has no version."""
        response = self._fetch_schema(f"{_get_subject_path(subject)}/versions/latest")
        return None if response is None else (response["id"], self._build_schema(response))

    def register_schema(self, subject: str, text: str, references: list[dict[str, Any]]) -> dict[str, Any]:
        """Return the "id" and "version" of a schema. It is registered only if absent, which needs write access."""
        path, body = _get_subject_path(subject), {"schema": text, "schemaType": self._schema_type}
        request = body | {"references": references} if references else body
        if found := self._send_request(path, request):
            return found
        if not (registered := self._send_request(f"{path}/versions", request)):
            raise DataError(f"The schema registry at {self.url} lacks a schema that {subject!r} refers to.")
        return registered if "version" in registered else self._send_request(path, request) or registered

    def _fetch_schema(self, path: str) -> dict[str, Any] | None:
        """Prefer the descriptor of a schema in .proto text, because a registry accepts text that `protoc` does not."""
        response = self._send_request(path)
        if response and response.get("schemaType") == "PROTOBUF" and not is_base64(response["schema"]):
            with suppress(Outage, DataError):  # Apicurio fails, or does not encode the descriptor in Base64.
                serialized = self._send_request(f"{path}{'&' if '?' in path else '?'}format=serialized")
                if serialized and is_base64(serialized["schema"]):
                    return serialized
        return response

    def _build_schema(self, response: dict[str, Any]) -> Schema:
        references: dict[str, str] = {}
        self._add_references(response, references, set())
        return Schema(response.get("schemaType") or "AVRO", response["schema"], tuple(references.items()))

    def _add_references(self, response: dict[str, Any], references: dict[str, str], visited: set[str]) -> None:
        for reference in response.get("references") or ():
            if reference["name"] not in visited:
                visited.add(reference["name"])
                version = "latest" if reference["version"] == -1 else reference["version"]
                path = f"{_get_subject_path(reference['subject'])}/versions/{version}"
                # A version that was soft-deleted still defines the messages that were written with it.
                if not (referenced := self._fetch_schema(f"{path}?deleted=true")):
                    raise DataError(f"A schema refers to {path}, which the registry at {self.url} does not have.")
                self._add_references(referenced, references, visited)
                references[reference["name"]] = referenced["schema"]

    def _send_request(self, path: str, body: dict[str, Any] | None = None) -> dict[str, Any] | None:
        """Return the response, or None if the registry reports that the subject or schema does not exist."""
        status, content = self._call_api(path, body)
        try:
            response = dict(json.loads(content))
        except ValueError, TypeError, RecursionError:
            response = {}
        if status == 200 and ("schema" if body is None else "id") in response:
            return response
        if status == 404 and response.get("error_code") in _NOT_FOUND_CODES:
            return None
        detail = f" ({str(response['message'])[:1000]})" if "message" in response else ""
        summary = f"The schema registry at {self.url} answered {path} with HTTP status {status}{detail}."
        if status in (401, 403):
            raise Outage(f"{summary} Check the username, password or token of tg.SchemaRegistry.")
        if status >= 500 or status in (408, 429):
            raise Outage(summary)
        if status == 409:
            raise IncompatibleSchemaError(f"{summary} Write records that are compatible with the subject's versions.")
        hint = "Fix the schema." if status == 422 else "Check that the URL is that of a Confluent-compatible API."
        raise DataError(f"{summary} {hint}")

    def _call_api(self, path: str, body: dict[str, Any] | None) -> tuple[int, bytes]:
        import ssl  # These take longer to import than the rest of a format.
        from http.client import HTTPException
        from urllib.error import HTTPError
        from urllib.request import Request, urlopen

        data = None if body is None else json.dumps(body).encode()
        request = Request(self.url + path, data, {"Content-Type": _CONTENT_TYPE, "Accept": _CONTENT_TYPE})
        if self._authorization:
            request.add_unredirected_header("Authorization", self._authorization)
        try:
            context = ssl.create_default_context(cafile=self._ca_file) if self._ca_file else None
            try:
                response = urlopen(request, timeout=TIMEOUT_SECONDS, context=context)
            except HTTPError as error:
                response = error
            with response:
                content = response.read(_MAX_RESPONSE_BYTES)
                if getattr(response, "length", None) and len(content) < _MAX_RESPONSE_BYTES:
                    raise HTTPException("the response is incomplete")
                return response.status, content
        except (OSError, HTTPException) as error:
            reason = getattr(error, "reason", error)
            raise Outage(f"The schema registry at {self.url} cannot be reached: {reason}.") from None


def _get_subject_path(subject: str) -> str:
    return f"/subjects/{quote(subject, safe='')}"
