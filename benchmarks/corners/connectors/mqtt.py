"""The jobs for `Mqtt`, at QoS 1, on a Mosquitto of their own. Plain Python uses paho-mqtt.

The input and the output are files in which the broker has saved the messages that wait for one persistent session.
"""

import getpass
import shutil
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from threading import Semaphore
from typing import Any

import iceflow as ice
from benchmarks.corners.data import Data
from benchmarks.corners.jobs import Checksum, Given, Job
from benchmarks.harness import free_ports, running

MOSQUITTO = shutil.which("mosquitto") or shutil.which("mosquitto", path="/usr/sbin")
TOPIC, READER, END = "pairs", "reader", "end"
IN_FLIGHT = 1000


@contextmanager
def broker(saved: Path) -> Iterator[int]:
    """Run a broker on loopback that loads and saves its sessions in this file, and yield its port."""
    port, config = int(free_ports(1)[0]), saved.with_name("mosquitto.conf")
    config.write_text(
        f"listener {port} 127.0.0.1\nallow_anonymous true\nuser {getpass.getuser()}\nmax_queued_messages 0\n"
        f"persistence true\npersistence_location {saved.parent}/\npersistence_file {saved.name}\n"
    )
    with running([str(MOSQUITTO), "-c", config], stderr=subprocess.DEVNULL) as process:
        while process.poll() is None:
            with socket.socket() as probe:
                if not probe.connect_ex(("127.0.0.1", port)):
                    break
            time.sleep(0.01)
        yield port


def connected(port: int, name: str) -> Any:
    from paho.mqtt.client import Client
    from paho.mqtt.enums import CallbackAPIVersion

    client = Client(CallbackAPIVersion.VERSION2, name, clean_session=name != READER)
    client.max_inflight_messages_set(IN_FLIGHT)
    client.connect("127.0.0.1", port)
    return client


def publish(port: int, payloads: Iterable[str]) -> None:
    client, room = connected(port, "writer"), Semaphore(IN_FLIGHT)
    client.on_publish = lambda *_: room.release()
    client.loop_start()
    for payload in payloads:
        room.acquire()
        client.publish(TOPIC, payload, qos=1)
    for _ in range(IN_FLIGHT):
        room.acquire()
    client.disconnect()
    client.loop_stop()


def receive(port: int) -> Iterator[tuple[str, str]]:
    messages: list[Any] = []
    client = connected(port, READER)
    client.on_message = lambda _, __, message: messages.append(message)
    while not client.loop():
        yield from ((message.topic, message.payload.decode()) for message in messages)
        messages.clear()


def text_of(pair: tuple[str, int]) -> str:
    return f"{pair[0]} {pair[1]}"


def saving(saved: Path, send: Callable[[int], None]) -> None:
    """Save all that `send(port)` publishes, and then `END`."""
    with broker(saved) as port:
        reader = connected(port, READER)
        reader.on_subscribe = lambda *_: reader.disconnect()
        reader.subscribe(TOPIC, qos=1)
        reader.loop_forever()
        send(port)
        publish(port, [END])


def plain_sink(data: Data, saved: Path) -> None:
    saving(saved, lambda port: publish(port, map(text_of, data.pairs())))


def sink(data: Data) -> None:
    def send(port: int) -> None:
        flow = ice.Flow("mqtt")
        Given(flow, data).pairs().map(text_of).sink(ice.io.Mqtt(f"mqtt://127.0.0.1:{port}", TOPIC))
        flow.run(workers=2)

    saving(data.output, send)


def copy_of(saved: Path) -> Path:
    return Path(shutil.copy(saved, saved.with_name("copy")))


def saved_messages(saved: Path) -> Iterator[tuple[str, str]]:
    with broker(copy_of(saved)) as port:
        yield from iter(receive(port).__next__, (TOPIC, END))


def source(data: Data) -> None:
    with broker(copy_of(data.directory / "input")) as port:
        flow = ice.Flow("mqtt")
        messages: ice.TSet[Any] = flow.source(ice.io.Mqtt(f"mqtt://127.0.0.1:{port}", TOPIC, client_id=READER))
        messages.take(data.size).sink(Checksum(data.output))
        flow.run(workers=2)


JOBS = [
    Job(
        "read Mqtt",
        lambda d: saved_messages(d.directory / "input"),
        size=6000,
        script=source,
        prepare=lambda d: plain_sink(d, d.directory / "input"),
    ),
    Job(
        "write Mqtt",
        lambda d: plain_sink(d, d.output),
        size=5000,
        script=sink,
        digest=lambda output: sum(map(hash, saved_messages(output))),
    ),
]
if MOSQUITTO is None:
    JOBS = []
    if Path(sys.argv[0]).name == "__main__.py":  # and not in each job's process
        print("The jobs for Mqtt are left out, since mosquitto is not installed.", file=sys.stderr)
