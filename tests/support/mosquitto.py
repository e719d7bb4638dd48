"""A real MQTT broker on a loopback port, clients that are not IceFlow's, and a relay that can misbehave."""

import contextlib
import getpass
import os
import select
import shutil
import socket
import subprocess
import threading
from itertools import islice

import pytest
from paho.mqtt.client import Client, MQTTv5
from paho.mqtt.enums import CallbackAPIVersion

from tests.support.runs import wait_until

HOST = "127.0.0.1"


def find(program):
    if found := shutil.which(program, path=f"{os.environ.get('PATH', '')}:/usr/sbin:/usr/local/sbin"):
        return found
    reason = f"needs the MQTT broker's `{program}`: install the package mosquitto"
    return (pytest.fail if os.environ.get("ICEFLOW_REQUIRE_INTEROP") == "1" else pytest.skip)(reason)


class Mosquitto:
    """Saves its sessions when it is stopped. Keywords are lines of its config, and `users` maps names to passwords.

    A keyword of None leaves that setting at Mosquitto's default.
    """

    def __init__(self, directory, users=None, **settings):
        self._program = find("mosquitto")
        self._directory = directory / "mosquitto"
        self._directory.mkdir()
        with socket.create_server((HOST, 0)) as free:
            self.port = free.getsockname()[1]
        self.url = f"mqtt://{HOST}:{self.port}"
        config = {
            "listener": f"{self.port} {HOST}",
            "user": getpass.getuser(),
            "allow_anonymous": "false" if users else "true",
            "persistence": "true",
            "persistence_location": f"{self._directory}/",
            "max_queued_messages": 60_000,
            "log_dest": "stderr",
        }
        if users:
            file = config["password_file"] = self._directory / "passwords"
            file.write_text("".join(f"{user}:{password}\n" for user, password in users.items()))
            subprocess.run([find("mosquitto_passwd"), "-U", file], check=True, capture_output=True)
        lines = [f"{key} {value}\n" for key, value in (config | settings).items() if value is not None]
        lines += [f"log_type {kind}\n" for kind in ("error", "warning", "notice", "information", "subscribe")]
        (self._directory / "config").write_text("".join(lines))
        self._process = None

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        self.kill()

    @property
    def log(self):
        return (self._directory / "log").read_text(errors="replace")

    def start(self):
        with (self._directory / "log").open("wb") as log:
            self._process = subprocess.Popen([self._program, "-c", self._directory / "config"], stderr=log)
        wait_until(lambda: " running" in self.log or self._process.poll() is not None)
        assert self._process.poll() is None, self.log
        return self

    def stop(self):
        def has_stopped():
            self._process.terminate()  # each time, since a broker that has only just started can miss the signal
            return self._process.poll() is not None

        wait_until(has_stopped)

    def kill(self):
        self._process.kill()
        self._process.wait()

    @classmethod
    def with_defaults(cls, directory):
        return cls(directory, persistence=None, max_queued_messages=None)

    def has_subscriber(self, topic):
        return f" {topic}\n" in self.log

    @contextlib.contextmanager
    def client(self, name="", login=None, *, version5=False):
        options = {"protocol": MQTTv5} if version5 else {"clean_session": not name}
        client = Client(CallbackAPIVersion.VERSION2, name, **options)
        if login:
            client.username_pw_set(*login)
        client.max_inflight_messages = 0
        client.reconnect_delay_set(0.05, 0.2)
        client.connect(HOST, self.port)
        try:
            yield client
        finally:
            client.disconnect()
            client.loop_stop()

    def publish(self, topic, payloads, login=None, **options):
        """Returns when the broker has acknowledged them all."""
        with self.client(login=login, version5="properties" in options) as client:
            client.socket().setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            payloads = iter(payloads)
            while sent := [client.publish(topic, payload, **{"qos": 1} | options) for payload in islice(payloads, 500)]:
                while not sent[-1].is_published():
                    assert client.loop() == 0, self.log

    @contextlib.contextmanager
    def listening(self, topic):
        """A list that gains each (topic, payload). Its session outlasts a restart of the broker."""
        heard = []
        with self.client("listener") as client:
            client.on_message = lambda _, __, message: heard.append((message.topic, message.payload))
            client.subscribe(topic, 1)
            client.loop_start()
            wait_until(lambda: self.has_subscriber(topic))
            yield heard


class Relay:
    """Passes one connection at a time on to a broker. With `old`, it refuses MQTT 5 as a 3.1.1 broker does."""

    def __init__(self, broker, *, old=False):
        self._port, self._old = broker.port, old
        self._server = socket.create_server((HOST, 0))
        self.url = f"mqtt://{HOST}:{self._server.getsockname()[1]}"
        self.connections = 0
        self.swallowing = False  # what the client sends goes nowhere
        self.swallowed = 0
        self.holding = False  # new connections are refused
        self._cut, self._closed = threading.Event(), threading.Event()
        self._thread = threading.Thread(target=self._run, daemon=True)

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._closed.set()
        self._thread.join()
        self._server.close()

    def cut(self, *, wait=True):
        """Break the connection, and wait for the next."""
        before = self.connections
        self._cut.set()
        wait_until(lambda: self.connections > before or not wait)

    def _run(self):
        while not self._closed.is_set():
            if select.select([self._server], [], [], 0.02)[0]:
                with self._server.accept()[0] as client, contextlib.suppress(OSError):
                    self._pass_on(client)

    def _pass_on(self, client):
        hello = client.recv(4096)
        if self.holding:
            return
        if self._old and b"MQTT\x05" in hello:
            client.sendall(b"\x20\x02\x00\x01")
            return
        with socket.create_connection((HOST, self._port)) as broker:
            for end in (client, broker):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            broker.sendall(hello)
            self._cut.clear()
            self.swallowing = False
            self.connections += 1
            while not (self._cut.is_set() or self._closed.is_set()):
                for end in select.select([client, broker], [], [], 0.02)[0]:
                    if not (data := end.recv(2**16)):
                        return
                    if end is client and self.swallowing:
                        self.swallowed += len(data)
                    else:
                        (broker if end is client else client).sendall(data)
