"""A schema registry on loopback, with the part of Confluent's REST API that clients use. It checks no compatibility."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit
from uuid import UUID


class MockRegistry(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _RequestHandler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.schemas, self.subjects, self.requests = [], {}, []
        self.authorization = self.failure_status = None
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def handle_api_request(self, parts, body):
        match parts, body:
            case ["schemas", "ids" | "guids" as kind, text], None:
                schema_id = int(text) if kind == "ids" else UUID(text).int
                return self._describe_schema(schema_id) if 0 < schema_id <= len(self.schemas) else {"error_code": 40403}
            case ["subjects", subject, "versions"], dict():
                self.schemas += [body] * (body not in self.schemas)
                ids, schema_id = self.subjects.setdefault(subject, []), self.schemas.index(body) + 1
                ids += [schema_id] * (schema_id not in ids)
                return self._describe_schema(schema_id, subject)
            case ["subjects", subject, *_], _ if subject not in self.subjects:
                return {"error_code": 40401}
            case ["subjects", subject, "versions", version], None:
                ids = self.subjects[subject]
                return self._describe_schema(ids[-1 if version == "latest" else int(version) - 1], subject)
            case ["subjects", subject], dict():
                ids = [schema_id for schema_id in self.subjects[subject] if self.schemas[schema_id - 1] == body]
                return self._describe_schema(ids[0], subject) if ids else {"error_code": 40403}
        return {"error_code": 404}

    def _describe_schema(self, schema_id, subject=None):
        version = {"subject": subject, "version": self.subjects[subject].index(schema_id) + 1} if subject else {}
        return self.schemas[schema_id - 1] | version | {"id": schema_id, "guid": str(UUID(int=schema_id))}


class _RequestHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        registry, content = self.server, self.rfile.read(int(self.headers.get("Content-Length", 0)))
        registry.requests.append((self.command, self.path))
        if registry.authorization not in (None, self.headers.get("Authorization")):
            status, response = 401, {"error_code": 401, "message": "Unauthorized"}
        elif registry.failure_status:
            status, response = registry.failure_status, {"message": "Unavailable"}
        else:
            parts = list(map(unquote, urlsplit(self.path).path.split("/")[1:]))
            body = {name: value for name, value in json.loads(content).items() if value} if content else None
            response = registry.handle_api_request(parts, body)
            status, response = (
                (404, response | {"message": "Not found"}) if "error_code" in response else (200, response)
            )
        data = json.dumps(response).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    do_POST = do_GET

    def log_message(self, *_):
        pass
