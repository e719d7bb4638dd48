"""A worker that is a new interpreter. The script forks, and the fork replaces itself with one."""

import gc
import io
import logging
import mmap
import os
import pickle
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import fields
from multiprocessing.connection import Connection
from pathlib import Path
from typing import IO, Any, NoReturn

from iceflow.local.script import shipping
from iceflow.local.script.exiting import forget_exit_handlers
from iceflow.local.script.open_files import relay_standard_streams
from iceflow.local.script.random_generators import NodeGenerators
from iceflow.local.workers.children import Leash, Role, live
from iceflow.local.workers.process import START_IN_WORKER, LogRelay, Uplink, WorkerProcess
from iceflow.model.secrets.redaction import known_secrets, remember
from iceflow.net.security.keys import load_keys
from iceflow.node.daemon import Launch
from iceflow.operators.connectors.sink import SinkActor
from iceflow.operators.connectors.source import SourceActor
from iceflow.programs.worker import ProgramWorker
from iceflow.runtime.actors.connectors import files_of
from iceflow.runtime.actors.program import Program

# IceFlow itself may be found only by the script's search path, so that is read first.
_BOOTSTRAP = """
import pickle, sys
leash, orders, program = map(int, sys.argv[1:])
orders = open(orders, "rb")
orders.seek(0)
sys.path[:], sys.argv[:] = pickle.load(orders)
from iceflow.local.workers.fresh_start import main
main(leash, orders, program)
"""


def write_orders(
    file: IO[bytes], launch: Launch, label: str, standard_streams: dict[str, int], scratch: Sequence[Path]
) -> None:
    """In the script: write all that one worker needs besides the program."""
    keys = scratch[0] / f"keys-of-{launch.settings.name}"
    if launch.keys is not None and not keys.exists():
        launch.keys.save(keys, durable=False)
    left_out = ("program", "keys", "on_starting")
    plain = {field.name: getattr(launch, field.name) for field in fields(launch) if field.name not in left_out}
    pickle.dump((sys.path, sys.argv), file)
    pickle.dump((plain, keys, label, standard_streams, scratch, known_secrets()), file)


def start(orders: IO[bytes], shipped: IO[bytes], program: Program, hash_seed: str, leash: Leash) -> NoReturn:
    """In the fork."""
    passed = [leash.fileno(), orders.fileno(), shipped.fileno()]
    for descriptor in (*passed, *_descriptors_of(program)):
        os.set_inheritable(descriptor, True)
    flags = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
    command = [sys.executable, *flags, "-P", "-c", _BOOTSTRAP, *map(str, passed)]
    os.execve(sys.executable, command, os.environ | {"PYTHONHASHSEED": hash_seed})


def main(leash_descriptor: int, orders: IO[bytes], program_descriptor: int) -> NoReturn:
    """In the new interpreter."""
    os.set_inheritable(leash_descriptor, False)
    with orders:
        plain, keys, label, standard_streams, scratch, secrets = pickle.load(orders)
    remember(secrets)
    process: WorkerProcess

    def begin(leash: Leash) -> None:
        nonlocal process
        forget_exit_handlers()
        uplink = Uplink(leash)
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(line_buffering=True)
        relay_standard_streams(standard_streams, uplink.relay)
        logging.root.addHandler(LogRelay(uplink))
        try:
            with open(program_descriptor, "rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as content:
                program, generators = shipping.load(content, uplink.relay)  # type: ignore[arg-type]
        except Exception as error:
            uplink.send("unloadable", f"{type(error).__name__}: {error}")
            os._exit(1)
        launch = Launch(program=program, keys=load_keys(keys), **plain)
        process = WorkerProcess(
            launch, uplink, NodeGenerators(program, generators, label), lost_threads=START_IN_WORKER
        )

    def end() -> None:
        gc.unfreeze()  # so that the files which came with the program are found too
        process.end()

    live(Role(lambda _: process.run(), begin, end), Connection(leash_descriptor), scratch)


def _descriptors_of(program: Program) -> list[int]:
    """Those that sources and sinks were given, as in `/dev/fd/7`."""
    actors = program.actors.values()
    if any(isinstance(actor, ProgramWorker) for actor in actors):  # it makes its sources later, and may name any
        return [int(name) for name in os.listdir("/dev/fd") if os.path.exists(f"/dev/fd/{name}")]
    connectors: list[Any] = [actor.source for actor in actors if isinstance(actor, SourceActor)]
    connectors += [actor.sink for actor in actors if isinstance(actor, SinkActor)]
    return [file for connector in connectors for file in files_of(connector) if isinstance(file, int) and file > 2]
