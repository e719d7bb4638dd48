"""The read-only HTTP server of `--http`."""

import asyncio
import json
import logging
import socket
import time
from collections.abc import Callable
from functools import cache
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

MAX_CONNECTIONS = 64  # full: the oldest is dropped, so that clients never use up the node's descriptors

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
_asset = cache(asset)


class MonitorServer:
    """Answers from the latest report, so that no request causes traffic among the nodes.

    Each view of a report is made at most once, and only if it is asked for. That is done beside the event loop.
    """

    def __init__(self, first: Report) -> None:
        self._first = first
        self._history = History()
        self._snapshot: Snapshot
        self._host_names: list[str] = []
        self._made: dict[str, asyncio.Future[bytes]] = {}

    async def serve(self, listener: socket.socket, report: Reporter) -> NoReturn:
        """Until it is cancelled, which closes `listener` and every connection."""
        is_private = is_loopback(listener.getsockname()[0])

        def disclosed(whole: Report) -> Report:
            return whole if is_private else without_details(whole)

        async def disclosed_report() -> Report:
            return disclosed(await report())

        self._show(self._history.add(disclosed(self._first), time.time()))
        self._host_names = [listener.host_name] if isinstance(listener, Listener) else []
        loop = asyncio.get_running_loop()
        complaints = logging.Logger("iceflow.http")  # a client's mistakes are answered, not logged
        complaints.addHandler(logging.NullHandler())
        handlers = web.Server(self._answer, access_log=None, logger=complaints, auto_decompress=False)

        def connect() -> web.RequestHandler:
            for oldest in handlers.connections[: 1 - MAX_CONNECTIONS]:
                _drop(oldest)
            return handlers()

        server = await loop.create_server(connect, sock=listener, backlog=MAX_CONNECTIONS // 2)
        try:
            while True:
                try:
                    await follow(disclosed_report, self._history, self._show)
                except Exception:  # looking at a flow must never end it
                    log.exception("the live page could not be brought up to date")
                    self._history = History()
                    await asyncio.sleep(_RETRY_SECONDS)
        finally:
            server.close()
            for handler in handlers.connections:
                _drop(handler)

    def _show(self, snapshot: Snapshot) -> None:
        self._snapshot, self._made = snapshot, {}

    def _may_be_rebound(self, request: web.BaseRequest) -> bool:
        """Whether it may come from a web page in a browser on this host, whose site has pointed its name at loopback.

        Requests from other hosts may use any name, since the names under which this host is known there are not known
        here. They get no details.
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
            return _response(200, _asset(path[1:]).encode(), _ASSETS[path])
        if path == "/health":
            return _health(self._snapshot, strict="strict" in request.query)
        if path not in _VIEWS:
            return _response(404, f"the routes are {', '.join(_VIEWS)} and /health\n".encode())
        content_type, make = _VIEWS[path]
        if path not in self._made:
            self._made[path] = asyncio.get_running_loop().run_in_executor(None, make, self._snapshot)
        try:
            return _response(200, await asyncio.shield(self._made[path]), content_type)
        except Exception:
            log.exception("%s could not be made", path)
            return _response(500, b"this could not be made; see the log\n")


def _health(snapshot: Snapshot, *, strict: bool) -> web.Response:
    """Without `strict` it serves as a liveness check, so a problem that no restart would cure leaves it at 200."""
    health = {"state": snapshot.state, "diagnosis": snapshot.diagnosis.as_json(), "problems": snapshot.problems}
    unhealthy = snapshot.state == "failed" or (strict and snapshot.problems)
    return _response(503 if unhealthy else 200, json.dumps(health).encode() + b"\n", "application/json")


def _response(status: int, body: bytes, content_type: str = "text/plain; charset=utf-8", **more: str) -> web.Response:
    return web.Response(status=status, body=body, headers=_HEADERS | more | {"Content-Type": content_type})


def _drop(handler: web.RequestHandler) -> None:
    if handler.transport is not None:
        handler.transport.abort()
