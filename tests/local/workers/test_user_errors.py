"""No exception from users' code passes for a good end, and what daemons outlive."""

import os
import signal
import subprocess
import sys
import time

import pytest

from iceflow.net.security.keys import Anchor
from iceflow.stream.protocol.names import app_prefix
from tests.support.forwarders import forwarder_uri

JOB = """
import asyncio, errno, os, random, socket, sys, time
import iceflow as ice

def write_to_a_closed_socket():
    ours, theirs = socket.socketpair()
    theirs.close()
    ours.send(b"text")

class Unprintable(Exception):
    def __str__(self):
        raise TypeError

class Checked(ice.Actor):
    def check(self):
        {check}

    def on_recv(self, port, records, tag):
        self.send_by("out", records, tag)

def step(n):
    {step}
    return n

def build(outputs="-"):
    flow = ice.Flow("job")
    numbers = flow.source(ice.io.Items(range(3))).map(step, name="mine").apply(Checked())
    for output in outputs.split(","):
        numbers.sink(ice.io.Lines(output))
    return flow
"""


def job(shell, step="pass", check="pass"):
    return shell.write("job.py", JOB.format(step=step, check=check))


def without_a_reader(shell, *arguments, **params):
    """As in `iceflow run ... | true`."""
    reading, writing = os.pipe()
    os.close(reading)
    try:
        return shell.run("job.py", *arguments, params=params, stdout=writing)
    finally:
        os.close(writing)


@pytest.mark.parametrize(
    ("statement", "words"),
    [
        ("sys.exit(0)", "SystemExit"),
        ("raise KeyboardInterrupt", "KeyboardInterrupt"),
        ("raise asyncio.CancelledError", "CancelledError"),
        ("raise GeneratorExit", "GeneratorExit"),
        ("raise ice.ConfigError('my own')", "my own"),
        ("raise OSError(errno.ENOSPC, 'my own')", "my own"),
        ("raise Unprintable", "Unprintable"),
    ],
)
def test_an_exception_of_any_class_fails_the_run_and_names_its_step(shell, statement, words):
    message = shell.run(job(shell, statement)).finish(1).err
    assert "'mine' (" in message and words in message


def test_os_exit_with_code_0_is_a_crash(shell):
    last = shell.run(job(shell, "os._exit(0)")).finish(1).err.splitlines()[-1]
    assert "exited with code 0, 3 times in a row" in last and "os._exit" in last


@pytest.mark.parametrize("statement", ["sys.exit(0)", "write_to_a_closed_socket()"])
def test_an_exception_in_check_is_no_good_end(shell, statement):
    run = shell.run(job(shell, check=statement))
    assert run.popen.wait(60) in (1, 2) and run.err


def test_a_steps_own_broken_pipe_fails_the_run_although_the_reader_has_left_too(shell):
    job(shell, "write_to_a_closed_socket()")
    assert "BrokenPipeError" in without_a_reader(shell, "--report", "-").finish(1).err


def test_a_reader_that_leaves_ends_a_run_quietly_only_if_no_other_output_is_cut_short(shell):
    job(shell, "print(n)")
    assert without_a_reader(shell).finish(0).err == ""
    assert "other outputs are incomplete" in without_a_reader(shell, outputs="file").refusal(1)
    job(shell)
    assert "other outputs are incomplete" in without_a_reader(shell, outputs="-,file").refusal(1)


def node(shell, uri, *arguments):
    return shell.iceflow("node", "job.py", "--name=a", "--state=state", "--forwarder", uri, *arguments)


def test_a_daemon_outlives_sighup_flushes_its_files_and_draws_anew_after_a_restart(shell):
    code = """
        import random, threading, time
        import iceflow as ice

        seeded, draws = random.Random(1), open("draws", "a")
        threading.Thread(target=time.sleep, args=(600,)).start()  # which keeps Python from exiting by itself

        def draw(line):
            print(seeded.random(), file=draws)
            return line

        def build():
            flow = ice.Flow("signals")
            flow.source(ice.io.Lines("in", follow=True)).map(draw).sink(ice.io.Lines("out"))
            return flow
    """
    shell.write("job.py", code)
    shell.write("in", "")

    def passes_on(daemon, line):
        with open(shell.directory / "in", "a") as file:
            print(line, file=file)
        daemon.until(lambda: line in shell.read("out"))

    with forwarder_uri() as uri:
        for start in ("first", "second"):
            daemon = node(shell, uri, "--insecure", f"--app=/signals/{shell.directory.name}-{os.getpid()}")
            passes_on(daemon, f"{start} before")
            os.kill(daemon.pid, signal.SIGHUP)
            passes_on(daemon, f"{start} after")
            os.kill(daemon.pid, signal.SIGTERM)
            daemon.finish(0)
    assert len(set(shell.read("draws").split())) == 4


def test_a_daemon_waits_while_its_clock_is_behind_its_certificate(shell):
    job(shell)
    name = f"/early/{os.getpid()}"
    anchor = Anchor.create(app_prefix(name))
    with forwarder_uri() as uri:
        anchor.issue("a", now=time.time() + 3600 + 4).save(shell.directory / "keys")  # valid from an hour before
        daemon = node(shell, uri, "--keys=keys", f"--app={name}", "--until-done")
        assert daemon.finish(0).out == "0\n1\n2\n"


@pytest.mark.parametrize(("limits", "code"), [("-Sn 64", 0), ("-n 64", 1)], ids=["soft", "hard"])
def test_the_soft_limit_of_open_files_is_raised_and_the_hard_one_is_named(shell, limits, code):
    script = """
        import iceflow as ice
        print(sum(ice.Flow("wide").source(ice.io.Items(range(20)), instances=20).collect()))
    """
    command = f"ulimit {limits}; exec {sys.executable} {shell.write('script.py', script)}"
    run = shell.start("sh", "-c", command, stdin=subprocess.DEVNULL).finish(code)
    assert run.out == "190\n" if code == 0 else "limit of 64 open files" in run.err.splitlines()[-1]
