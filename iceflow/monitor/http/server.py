"""The read-only HTTP server of `--http`."""

import asyncio
import json
import logging
import socket
import time
from collections.abc import Callable
from typing import NoReturn

from aiohttp import web

from iceflow.monitor.analysis.history import History, Reporter, Snapshot, follow
from iceflow.monitor.http import prometheus
from iceflow.monitor.http.address import Listener
from iceflow.monitor.http.disclosure import is_loopback, names_this_host, without_details
from iceflow.monitor.page.document import page_of
from iceflow.monitor.page.markup import asset
from iceflow.monitor.report_rows import Report

log = logging.getLogger("iceflow")

MAX_CONNECTIONS = 64  # one more drops the oldest, so that clients cannot use up the node's file descriptors

_RETRY_SECONDS = 10.0
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
        "base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    ),
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-store",
    "Server": "IceFlow",
}
_ASSETS = {
    "/page.css": "text/css; charset=utf-8",
    "/drawing.css": "text/css; charset=utf-8",
    "/page.js": "text/javascript; charset=utf-8",
    "/icon.svg": "image/svg+xml",
}
_VIEWS: dict[str, tuple[str, Callable[[Snapshot], bytes]]] = {
    "/": ("text/html; charset=utf-8", page_of),
    "/metrics": (prometheus.CONTENT_TYPE, prometheus.metrics_of),
    "/report.json": ("application/json", lambda snapshot: json.dumps(snapshot.as_json(), indent=2).encode() + b"\n"),
}


class MonitorServer:
    """Answers requests from the latest report, so that no request causes traffic between the nodes.

    Each view of a report (the page, the metrics, the JSON) is rendered at most once, and only if it is requested. A
    thread renders it, to keep the event loop free.
    """

    def __init__(self, first: Report) -> None:
        self._first = first
        self._history = History()
        self._snapshot: Snapshot
        self._host_names: list[str] = []
        self._rendered: dict[str, asyncio.Future[bytes]] = {}

    async def serve(self, listener: socket.socket, report: Reporter) -> NoReturn:
        """Serve until cancelled, which closes `listener` and every connection."""
        is_private = is_loopback(listener.getsockname()[0])

        def disclosed(whole: Report) -> Report:
            return whole if is_private else without_details(whole)

        async def disclosed_report() -> Report:
            return disclosed(await report())

        self._show(self._history.add(disclosed(self._first), time.time()))
        self._host_names = [listener.host_name] if isinstance(listener, Listener) else []
        loop = asyncio.get_running_loop()
        silent_log = logging.Logger("iceflow.http")  # a bad request gets an error response, and is not logged
        silent_log.addHandler(logging.NullHandler())
        handlers = web.Server(self._answer, access_log=None, logger=silent_log, auto_decompress=False)

        def connect() -> web.RequestHandler:
            for oldest in handlers.connections[: 1 - MAX_CONNECTIONS]:
                _drop(oldest)
            return handlers()

        server = await loop.create_server(connect, sock=listener, backlog=MAX_CONNECTIONS // 2)
        try:
            while True:
                try:
                    await follow(disclosed_report, self._history, self._show)
                except Exception:  # a fault in monitoring must not stop the flow
                    log.exception("the live page could not be brought up to date")
                    self._history = History()
                    await asyncio.sleep(_RETRY_SECONDS)
        finally:
            server.close()
            for handler in handlers.connections:
                _drop(handler)

    def _show(self, snapshot: Snapshot) -> None:
        self._snapshot, self._rendered = snapshot, {}

    def _may_be_rebound(self, request: web.BaseRequest) -> bool:
        """Whether the request may be a DNS rebinding attack.

        In such an attack, a web site that is open in a browser on this host points its own name at loopback. Requests
        from other hosts may use any name, because this host cannot know what they call it. They get no details anyway.
        """
        arrived_at, host = request.get_extra_info("sockname"), request.headers.get("Host")
        is_from_here = arrived_at is None or is_loopback(arrived_at[0])
        return is_from_here and host is not None and not names_this_host(host, self._host_names)

    async def _answer(self, request: web.BaseRequest) -> web.Response:
        path = request.path
        if self._may_be_rebound(request):
            return _response(403, b"ask for this server as localhost, by its IP address, or by the name in --http\n")
        if request.method not in ("GET", "HEAD"):
            return _response(405, b"this server is read-only\n", Allow="GET, HEAD")
        if path in _ASSETS:
            return _response(200, asset(path[1:]).encode(), _ASSETS[path])
        if path == "/health":
            return _health(self._snapshot, strict="strict" in request.query)
        if path not in _VIEWS:
            return _response(404, f"the routes are {', '.join(_VIEWS)} and /health\n".encode())
        content_type, make = _VIEWS[path]
        if path not in self._rendered:
            self._rendered[path] = asyncio.get_running_loop().run_in_executor(None, make, self._snapshot)
        try:
            return _response(200, await asyncio.shield(self._rendered[path]), content_type)
        except Exception:
            log.exception("%s could not be made", path)
            return _response(500, b"this could not be made; see the log\n")


def _health(snapshot: Snapshot, *, strict: bool) -> web.Response:
    """Answer /health. Without `strict` it is a liveness check, so problems that no restart would cure give 200."""
    health = {"state": snapshot.state, "diagnosis": snapshot.diagnosis.as_json(), "problems": snapshot.problems}
    unhealthy = snapshot.state == "failed" or (strict and snapshot.problems)
    return _response(503 if unhealthy else 200, json.dumps(health).encode() + b"\n", "application/json")


def _response(status: int, body: bytes, content_type: str = "text/plain; charset=utf-8", **more: str) -> web.Response:
    return web.Response(status=status, body=body, headers=_HEADERS | more | {"Content-Type": content_type})


def _drop(handler: web.RequestHandler) -> None:
    if handler.transport is not None:
        handler.transport.abort()
