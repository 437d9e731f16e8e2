"""The HTTP routes."""

import socket
from hmac import compare_digest
from pathlib import Path

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler
from prometheus_client import CONTENT_TYPE_LATEST

from tidegate.jobmanager.dashboard.prometheus import PrometheusExporter
from tidegate.jobmanager.dashboard.status_cache import StatusCache

_PAGE_DIRECTORY = Path(__file__).parent / "page"
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src data:; frame-ancestors 'none'",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}


def serve_dashboard(status_cache: StatusCache, token: str, listener: socket.socket) -> None:
    routes, exporter = web.RouteTableDef(), PrometheusExporter()

    @web.middleware
    async def check_token(request: web.Request, handler: Handler) -> web.StreamResponse:
        request_token = request.headers.get("Authorization", "").removeprefix("Bearer ") or request.query.get(
            "token", ""
        )
        is_public = request.path == "/health" or request.path.startswith("/page/")  # These expose no job data.
        if not is_public and not (request_token.isascii() and compare_digest(request_token, token)):
            if request.path == "/":
                return web.FileResponse(_PAGE_DIRECTORY / "unauthorized.html", status=401, headers=_HEADERS)
            text = "The dashboard token is required. `tidegate cluster status` prints the URL with the token.\n"
            raise web.HTTPUnauthorized(text=text, headers={"WWW-Authenticate": "Bearer"})
        response = await handler(request)
        response.headers.update(_HEADERS)
        return response

    @routes.get("/")
    async def get_page(_: web.Request) -> web.StreamResponse:
        return web.FileResponse(_PAGE_DIRECTORY / "index.html")

    @routes.get("/health")
    async def get_health(_: web.Request) -> web.Response:
        return (
            _build_json_response({"status": "ok"})
            if status_cache.is_healthy
            else _build_json_response({"status": "stuck"}, 503)
        )

    @routes.get("/metrics")
    async def get_metrics(_: web.Request) -> web.Response:
        return web.Response(
            body=exporter.render_metrics(status_cache.cluster), headers={"Content-Type": CONTENT_TYPE_LATEST}
        )

    @routes.get("/api/cluster")
    async def get_cluster(_: web.Request) -> web.Response:
        return _build_json_response(status_cache.cluster)

    @routes.get("/api/jobs/{name:.+}")
    async def get_job(request: web.Request) -> web.Response:
        return _build_job_response(status_cache.get_job_status(name := request.match_info["name"]), name)

    @routes.get("/api/history")
    async def get_history(request: web.Request) -> web.Response:
        return _build_job_response(status_cache.get_job_history(name := request.query.get("job", "")), name)

    routes.static("/page", _PAGE_DIRECTORY)
    app = web.Application(middlewares=[check_token])
    app.add_routes(routes)
    web.run_app(app, sock=listener, print=None, access_log=None, handle_signals=False)


def _build_job_response(value: object, name: str) -> web.Response:
    return (
        _build_json_response({"error": f"There is no job named {name!r}. /api/cluster lists the jobs."}, 404)
        if value is None
        else _build_json_response(value)
    )


def _build_json_response(value: object, status: int = 200) -> web.Response:
    return web.Response(body=msgspec.json.encode(value), status=status, content_type="application/json")
