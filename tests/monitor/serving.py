"""The server on made-up reports, and a client."""

import asyncio
import contextlib
import http.client
import threading
import time

from iceflow.monitor.http.address import listen_at
from iceflow.monitor.http.server import MonitorServer


@contextlib.contextmanager
def serving(scene):
    """Gives the port. The scene may be changed meanwhile."""
    listener, loop = listen_at("127.0.0.1:0"), asyncio.new_event_loop()

    async def report():
        return scene.report(time.monotonic())

    task = loop.create_task(MonitorServer(scene.report(time.monotonic() - 1)).serve(listener, report))
    thread = threading.Thread(target=loop.run_until_complete, args=[asyncio.wait([task])])
    port = listener.getsockname()[1]
    thread.start()
    try:
        yield port
    finally:
        loop.call_soon_threadsafe(task.cancel)
        thread.join()
        loop.run_until_complete(asyncio.sleep(0))
        loop.close()


def get(port, path, method="GET", host="127.0.0.1"):
    with contextlib.closing(http.client.HTTPConnection(host, port, timeout=60)) as connection:
        connection.request(method, path)
        response = connection.getresponse()
        response.text = response.read().decode()
        return response
