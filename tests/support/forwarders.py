"""Real forwarder processes for tests."""

import contextlib
import os
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

COMMAND = [sys.executable, "-m", "iceflow", "forwarder"]


def free_port():
    """A loopback port that was free just now, for both TCP and UDP."""
    while True:
        with socket.socket() as tcp, socket.socket(type=socket.SOCK_DGRAM) as udp, contextlib.suppress(OSError):
            tcp.bind(("127.0.0.1", 0))
            udp.bind(tcp.getsockname())
            return tcp.getsockname()[1]


class ForwarderProcess:
    """`iceflow forwarder` on a private socket, `uri`, and on whatever else `listen` holds. Use it in a `with`.

    `routes` holds "PREFIX=URI". After `kill` or `stop`, `start` brings it back at the same addresses.
    """

    def __init__(self, *, listen=(), routes=(), multicast=()):
        self._directory = tempfile.TemporaryDirectory(prefix="icefw-")  # pytest's own paths are too long for a socket
        self.path = Path(self._directory.name, "nfd.sock")
        self.uri = f"unix://{self.path}"
        self._log = self.path.with_name("log")
        options = {"--listen": [self.uri, *listen], "--route": routes, "--multicast": multicast}
        self._arguments = [word for option, values in options.items() for value in values for word in (option, value)]
        self.process = None

    def __enter__(self):
        try:
            return self.start()
        except BaseException:
            self.__exit__()
            raise

    def __exit__(self, *_):
        self.stop()
        self._directory.cleanup()

    @property
    def pid(self):
        return self.process.pid

    @property
    def log(self):
        """What it has written since it last started."""
        return self._log.read_text()

    def start(self):
        with self._log.open("w") as log:
            self.process = subprocess.Popen([*COMMAND, *self._arguments], stdin=subprocess.DEVNULL, stderr=log)
        deadline = time.monotonic() + 60
        while "forwarding on" not in self.log:
            if self.process.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"the forwarder did not start:\n{self.log}")
            time.sleep(0.005)
        return self

    def kill(self):
        self.process.kill()
        self.process.wait()

    def stop(self):
        """End it with SIGTERM, and return its exit code."""
        if self.process is None:
            return None
        self.process.terminate()
        try:
            return self.process.wait(10)
        except subprocess.TimeoutExpired:
            self.kill()
            raise

    def peak_megabytes(self):
        """Linux only."""
        status = Path(f"/proc/{self.pid}/status").read_text()
        return int(status.partition("VmHWM:")[2].split()[0]) / 1024


@contextlib.contextmanager
def forwarder_uri():
    """The URI in ICEFLOW_TEST_FORWARDER, or else that of a private forwarder that lasts as long as the block."""
    if uri := os.environ.get("ICEFLOW_TEST_FORWARDER"):
        yield uri
    else:
        with ForwarderProcess() as forwarder:
            yield forwarder.uri
