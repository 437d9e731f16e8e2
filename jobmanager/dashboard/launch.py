"""Binds the dashboard's port, and runs the web server in a thread."""

import hmac
import socket
import threading
from contextlib import suppress

from tidegate.jobmanager.dashboard.status_cache import StatusCache
from tidegate.runtime.errors import TidegateError
from tidegate.runtime.home import HomeDirectory, replace_file


def start_dashboard(status_cache: StatusCache, home: HomeDirectory, bind: str, port: int) -> str:
    """Serve until the process exits. Return the dashboard URL, including the access token."""
    listener = _bind_listener(home, bind, port)
    # Derived from the secret, so bookmarks and Prometheus jobs stay valid after a restart. HMAC is not reversible.
    token = hmac.digest(home.load_secret(), b"dashboard", "sha256").hex()[:32]

    def run_server() -> None:
        from tidegate.jobmanager.dashboard import web  # A slow import, which must not delay job start-up.

        web.serve_dashboard(status_cache, token, listener)

    threading.Thread(target=run_server, name="tidegate-dashboard", daemon=True).start()
    return f"http://{'127.0.0.1' if bind == '0.0.0.0' else bind}:{listener.getsockname()[1]}/?token={token}"


def _bind_listener(home: HomeDirectory, bind: str, port: int) -> socket.socket:
    """If `port` is 0, reuse the last port of `home` if it is free, so that open pages reconnect after a restart."""
    port_file = home.create_subdirectory("cluster") / "dashboard-port"
    if not port:
        with suppress(OSError, ValueError):
            return socket.create_server((bind, int(port_file.read_text())))
    try:
        listener = socket.create_server((bind, port))
    except OSError as error:
        raise TidegateError(f"The dashboard cannot listen on {bind}:{port}: {error.strerror}.") from None
    replace_file(port_file, str(listener.getsockname()[1]).encode())
    return listener
