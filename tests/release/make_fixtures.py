"""Makes this release's fixtures: `python -m tests.release.make_fixtures`.

They are two runs of `job.py` that were killed in mid-flow, one of `iceflow run` and one of two daemons with their keys.
The keys are for tests only. Never make the archives of a version again once it is released.
"""

import contextlib
import importlib.metadata
import io
import shutil
import sys
import tarfile
import tempfile
from collections import Counter
from pathlib import Path

from tests.release import job
from tests.support.forwarders import ForwarderProcess, free_port
from tests.support.runs import Shell, total, wait_until

FIXTURES = Path(__file__).with_name("fixtures")

# The command line, but every certificate is valid from 2000 to 2200, so that no fixture depends on the date.
LASTING = """
from iceflow.cli.main import main
from iceflow.net.security import keys
make = keys.make_certificate
keys.make_certificate = lambda name, key, start, end, *signer: make(name, key, 946_684_800, 7_258_118_400, *signer)
main()
"""
OFFERS = {"a": ["--actors", "read,pairs,write"], "b": []}


def iceflow(shell, *arguments):
    return shell.start(sys.executable, "-c", LASTING, *arguments, env={"HOLD": "1"})


def make_run(shell, forwarder):
    run = iceflow(shell, "run", "job.py", "--workers", 2, "--state", "state", "--forwarder", forwarder)
    bring_to_mid_flow(shell, "--state", "state")
    run.kill_all()


def make_daemons(shell, forwarder):
    iceflow(shell, "keys", "init", "anchor", "--app", "/fixture").finish()
    iceflow(shell, "keys", "issue", "anchor", "--node", "ops", "--out", "keys-ops", "--admin").finish()
    nodes = []
    for name, offer in OFFERS.items():
        iceflow(shell, "keys", "issue", "anchor", "--node", name, "--out", f"keys-{name}").finish()
        own = ["--name", name, "--keys", f"keys-{name}", "--state", f"state-{name}", *offer]
        nodes.append(iceflow(shell, "node", "job.py", *own, "--forwarder", forwarder))
    bring_to_mid_flow(shell, "--keys", "keys-ops", "--forwarder", forwarder)
    for node in nodes:
        node.kill_all()


def bring_to_mid_flow(shell, *access):
    """Every actor has committed something, one epoch and one window are open, and `totals` has been rescaled."""

    def has_caught_up():
        report = shell.status("/fixture", *access)
        read = report and total(report, "read", "records_out")
        if not read or any(
            total(report, actor, "records_in") != read for actor in ("pairs", "distinct", "gather", "keep")
        ):
            return False
        last = read - 1
        return Counter(line.split("\t")[0] for line in shell.read("results.tsv").splitlines()) == {
            "total": read,
            "window": last // job.WINDOW * 7,
            "loop": last // job.ROWS_PER_EPOCH * 7,
            "joined": last // job.ROWS_PER_EPOCH * 7,
            "distinct": last // job.ROWS_PER_EPOCH,
        }

    wait_until(has_caught_up, lambda: shell.read("results.tsv"))
    shell.iceflow("scale", "/fixture", "totals", 3, *access).finish()
    wait_until(has_caught_up, lambda: shell.read("results.tsv"))


def pack(directory, archive):
    """With nothing of this machine: no owners, times or paths. `job.write_input` makes the input again."""
    with tarfile.open(archive, "w:xz") as tar:
        for file in sorted(directory.rglob("*")):
            if file.is_file() and file.name != "readings.csv" and file.suffix != ".pyc":
                content, entry = file.read_bytes(), tarfile.TarInfo(str(file.relative_to(directory)))
                for path in (directory.parent, FIXTURES.parents[2], sys.prefix):
                    assert f"{path}/".encode() not in content, f"{entry.name} names {path}"
                entry.size, entry.mode = len(content), file.stat().st_mode & 0o777
                tar.addfile(entry, io.BytesIO(content))


def main():
    FIXTURES.mkdir(exist_ok=True)
    for kind, make in (("run", make_run), ("daemons", make_daemons)):
        uri = f"tcp://127.0.0.1:{free_port()}"  # a run stores it, and a socket's path would be this machine's
        with (
            tempfile.TemporaryDirectory() as scratch,
            ForwarderProcess(listen=[uri]),
            contextlib.closing(Shell(Path(scratch))) as shell,
        ):
            shutil.copy(job.__file__, scratch)
            job.write_input(shell.directory)
            make(shell, uri)
            archive = FIXTURES / f"{importlib.metadata.version('iceflow')}-{kind}.tar.xz"
            pack(shell.directory, archive)
        print(f"{archive.name}: {archive.stat().st_size:,} bytes")


if __name__ == "__main__":
    main()
