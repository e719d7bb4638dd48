"""`--http`, `status` and `top`, with real processes."""

import json
import os
import re
import select
import signal
import socket
import sys
import termios
from pathlib import Path

import pytest

from tests.monitor.serving import get
from tests.support.daemons import Deployment, until
from tests.support.forwarders import forwarder_uri

SLOW = Path(__file__).with_name("slow.py")
ANNOUNCEMENT = r"the live page is at http://127\.0\.0\.1:(\d+)/"


def report_at(port):
    return json.loads(get(port, "/report.json").text)


def diagnosed(report, cause, actor):
    """The first of `report()` that says so."""
    seen = []

    def ask():
        seen.append(report())
        return (seen[-1]["diagnosis"]["cause"], seen[-1]["diagnosis"]["actor"]) == (cause, actor)

    until(ask, lambda: {report["diagnosis"]["sentence"] for report in seen})
    return seen[-1]


def test_any_daemon_names_a_slow_actor_a_dead_node_and_a_failure(tmp_path):
    (mode := tmp_path / "mode").write_text("sleep")
    with forwarder_uri() as uri, Deployment(tmp_path, uri, SLOW, {"directory": tmp_path}) as app:
        viewer = app.node("c", "--actors", "write", "--http", "127.0.0.1:0").says("the live page")
        port = int(re.search(ANNOUNCEMENT, viewer.log)[1])
        alone = diagnosed(lambda: report_at(port), "unplaced", "read")
        assert alone["founder"] is None and list(alone["actors"]) == ["read", "work", "write"]
        assert get(port, "/").status == get(port, "/metrics").status == get(port, "/health").status == 200

        app.node("a", "--actors", "read")
        worker = app.node("b", "--actors", "work")
        assert diagnosed(lambda: report_at(port), "waiting", "work")["diagnosis"]["nodes"] == ["b"]
        mode.write_text("compute")
        text, frame = app.command("status"), app.command("top")
        diagnosed(app.status, "cpu", "work")
        mode.write_text("sleep")
        assert text.exits(0).out.splitlines()[1].endswith(".")
        assert re.search(r"^read > work +direct +[\d.]", frame.exits(0).out, re.MULTILINE) and "\x1b" not in frame.out

        worker.kill()
        text = app.command("status")
        assert diagnosed(lambda: report_at(port), "down", "work")["diagnosis"]["nodes"] == ["b"]
        assert f'iceflow_node_up{{app="{app.app}",node="b"}} 0.0' in get(port, "/metrics").text
        assert "Node b is down or out of reach, so the flow waits for work/1." in text.exits(0).out

        (tmp_path / "fail").touch()  # the others stay a while, for `b` to hear of it
        until(lambda: get(port, "/health").status == 503)
        assert "ValueError: &lt;b&gt;told&lt;/b&gt; to fail" in get(port, "/").text


class Terminal:
    def __init__(self):
        self.master, self.slave = os.openpty()
        termios.tcsetwinsize(self.slave, (8, 100))
        self.modes, self.shown = termios.tcgetattr(self.slave), ""

    def shows(self, text):
        """Wait for it, among what is written from now on."""

        def read():
            while select.select([self.master], [], [], 0)[0]:
                self.shown += os.read(self.master, 65536).decode(errors="replace")
            return text in self.shown

        self.shown = ""
        until(read, lambda: self.shown)


@pytest.fixture
def terminal():
    yield (terminal := Terminal())
    os.close(terminal.master)
    os.close(terminal.slave)


def test_the_page_and_top_of_a_local_run_follow_a_rescaling_and_outlive_a_killed_worker(shell, terminal):
    shell.write("mode", "sleep")
    flags = ["--workers", 2, "--state", "state", "--http", "127.0.0.1:0"]
    run = shell.run(SLOW, *flags, params={"directory": shell.directory})
    port = int(run.until(lambda: re.search(ANNOUNCEMENT, run.err))[1])
    before = diagnosed(lambda: report_at(port), "waiting", "work")
    (host,) = before["diagnosis"]["nodes"]
    screen = {"stdin": terminal.slave, "stdout": terminal.slave, "env": {"TERM": "xterm"}}
    top = shell.iceflow("top", "slow", "--state", "state", **screen)
    terminal.shows("is the bottleneck")
    assert termios.tcgetattr(terminal.slave) != terminal.modes and "read > work" not in terminal.shown
    os.write(terminal.master, b" ")
    terminal.shows("read > work")

    scaling = shell.iceflow("scale", "slow", "work", 2, "--state", "state")
    terminal.shows("running, 4 instances")
    scaling.finish()

    os.kill(before["nodes"][host]["pid"], signal.SIGKILL)
    until(lambda: report_at(port)["nodes"][host]["pid"] not in (None, before["nodes"][host]["pid"]))
    assert diagnosed(lambda: report_at(port), "waiting", "work")["nodes"][host]["restarts"] == 1

    def leaves(top, code):
        terminal.shows("\x1b[?25h\x1b[?1049l")
        assert top.finish(code).err == "" and termios.tcgetattr(terminal.slave) == terminal.modes

    os.write(terminal.master, b"q")
    leaves(top, 0)
    top = shell.iceflow("top", "slow", "--state", "state", **screen)
    terminal.shows("q quits")
    top.interrupt()
    leaves(top, 130)
    run.interrupt()
    run.finish(130)
    with pytest.raises(ConnectionRefusedError):
        get(port, "/")


def test_a_busy_or_bad_address_stops_both_commands_before_anything_runs(shell):
    target = [SLOW, "-p", f"directory={shell.directory}", "--state", "state"]
    with socket.create_server(("127.0.0.1", 0)) as busy:
        run = shell.iceflow("run", *target, "--http", f"127.0.0.1:{busy.getsockname()[1]}")
        access = ["--name", "a", "--insecure", "--forwarder", "unix:///nonexistent/nfd.sock"]
        node = shell.iceflow("node", *target, *access, "--http", "8080")
        assert "Address already in use" in run.refusal(2) and "HOST:PORT" in node.refusal(2)
    assert not list(shell.directory.iterdir())


def test_a_plain_run_loads_neither_the_server_nor_rich(shell):
    run = shell.start(sys.executable, "-X", "importtime", "-m", "iceflow", "run", "hamming", "-p", "count=3").finish()
    assert "iceflow.local.supervisor" in run.err
    assert not re.search(r"http.server|aiohttp.web|prometheus|\brich\b", run.err)
