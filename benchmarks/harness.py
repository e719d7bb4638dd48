"""Runs whole processes, and measures them from outside. The memory figures need Linux."""

import argparse
import compileall
import contextlib
import json
import os
import shutil
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

HERE = Path(__file__).parent
WORK = HERE / ".work"
# Some of PyFlink's servers ignore the addresses in its settings, so it gets a network that has nothing but loopback.
ISOLATED = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]

Command: TypeAlias = Sequence[str | Path]


class Measured(NamedTuple):
    """The wall time, peak memory and CPU time of one run."""

    seconds: float
    peak_mb: float  # of the largest single process
    cpu_seconds: float  # of all processes together


def add_peer_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--peer-python", default=sys.executable, help="a Python that has the other engines")


def add_baseline_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--baseline", metavar="PYTHON", help="a Python that has another IceFlow, to compare with")


def versions(baseline: str | None) -> dict[str, str]:
    """Return the Python of each IceFlow that is to be measured, by its name in the tables."""
    return {"IceFlow": sys.executable} | ({"Baseline": baseline} if baseline else {})


@cache
def compile_checkout() -> None:
    """Compile IceFlow to bytecode. pip has done that for the peers, but does not do it for a checkout."""
    WORK.mkdir(exist_ok=True)
    for package in ("iceflow", "apps"):
        compileall.compile_dir(HERE.parent / package, quiet=1)


def iceflow_run(
    target: str | Path, *options: str | Path, workers: int = 2, python: Any = sys.executable, **params: object
) -> list[str | Path]:
    """Return the command that runs a flow. For another `python`, the flow must not import from `benchmarks`."""
    compile_checkout()
    flags = [word for key, value in params.items() for word in ("-p", f"{key}={value}")]
    isolation = [] if python == sys.executable else ["-P"]  # or it would import this checkout from the current folder
    return [python, *isolation, "-m", "iceflow", "run", target, "--workers", str(workers), *flags, *options]


def measure(*commands: Command, stdout: int | None = None) -> Measured:
    """Run the commands together, and measure them.

    A child's peak memory starts at the size of this process, so the caller must stay small.
    """
    started, peak_kb, cpu_seconds = time.perf_counter(), 0, 0.0
    with contextlib.ExitStack() as stack:
        for process in [stack.enter_context(running(command, stdout=stdout)) for command in commands]:
            _, status, usage = os.wait4(process.pid, 0)
            process.returncode, peak_kb = os.waitstatus_to_exitcode(status), max(peak_kb, usage.ru_maxrss)
            cpu_seconds += usage.ru_utime + usage.ru_stime
            if process.returncode:
                sys.exit(f"exit code {process.returncode} from {process.args!r}")
        return Measured(time.perf_counter() - started, peak_kb * 1024 / 1e6, cpu_seconds)


@contextlib.contextmanager
def running(
    command: Command, stdout: int | None = None, stderr: int | None = None
) -> Iterator[subprocess.Popen[bytes]]:
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=stdout, stderr=stderr) as process:
        try:
            yield process
        finally:
            process.terminate()


@contextlib.contextmanager
def own_forwarder(*options: str) -> Iterator[Path]:
    """Run the embedded forwarder, and yield the path of its socket."""
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "nfd.sock")
        command = [sys.executable, "-m", "iceflow", "forwarder", *options, "--listen", f"unix://{path}"]
        with running(command) as forwarder:
            while not path.exists():
                if forwarder.poll() is not None:
                    sys.exit("the forwarder did not start")
                time.sleep(0.01)
            yield path


def free_ports(count: int) -> list[str]:
    with contextlib.ExitStack() as stack:
        listeners = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [str(listener.getsockname()[1]) for listener in listeners]


def clear(state: Path, output: Path) -> None:
    """Remove what an earlier run has left."""
    shutil.rmtree(state, ignore_errors=True)
    output.unlink(missing_ok=True)


def medians(ways: Mapping[str, Callable[[], float]], runs: int) -> dict[str, float]:
    """Return the median of the figures that each way gives. They run in turns, so a drift in speed affects all."""
    rounds = [[way() for way in ways.values()] for _ in range(runs)]
    return dict(zip(ways, map(statistics.median, zip(*rounds, strict=True)), strict=True))


def race(
    commands: Mapping[str, Command], runs: int, reset: Callable[[], None], result: Callable[[str], object]
) -> dict[str, Measured]:
    """Run the commands in turns, and return the median time and the greatest peak of each.

    `reset` is called before every run, and `result` after it. All results must be equal.
    """
    found: dict[str, list[Measured]] = {name: [] for name in commands}
    expected = None
    for _ in range(runs):
        for name, command in commands.items():
            reset()
            found[name].append(measure(command))
            output = result(name)
            if output != (expected := expected or output):
                sys.exit(f"the output of {name} differs from that of {next(iter(commands))}")
    return {
        name: Measured(
            statistics.median(run.seconds for run in all_runs),
            max(run.peak_mb for run in all_runs),
            statistics.median(run.cpu_seconds for run in all_runs),
        )
        for name, all_runs in found.items()
    }


def status(app: str, state: Path) -> dict[str, Any]:
    command: list[str | Path] = [sys.executable, "-m", "iceflow", "status", app, "--state", state, "--json"]
    report: dict[str, Any] = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    return report


def resident_mb(parent: int) -> list[float]:
    """Return the resident memory of each child of a process, in the order in which they were started."""
    sizes = []
    for pid in Path(f"/proc/{parent}/task/{parent}/children").read_text().split():
        with contextlib.suppress(OSError):
            sizes.append(int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 1e6)
    return sizes


def disk_mb(directory: Path) -> float:
    total = 0
    for path in directory.rglob("*"):
        with contextlib.suppress(OSError):
            total += path.stat().st_size
    return total / 1e6


def last_line(path: Path) -> str:
    """The last whole line of a file that is being written."""
    with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
        file.seek(max(file.seek(0, os.SEEK_END) - 4096, 0))
        lines = file.read().split(b"\n")
        return lines[-2].decode() if len(lines) > 1 else ""
    return ""


def print_table(rows: Sequence[Sequence[str]]) -> None:
    for row in (rows[0], ["---"] * len(rows[0]), *rows[1:]):
        print("| " + " | ".join(row) + " |", flush=True)
