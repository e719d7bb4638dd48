"""Labels and `start="ready"` on real daemons, with a flow in YAML."""

import json
import re
import urllib.request

import pytest

from tests.support.daemons import Squares, hosts, until

MODEL = """
import time
from pathlib import Path

import iceflow as ice


class Model(ice.Actor):
    def __init__(self, directory: str):
        self.directory = directory

    def on_start(self):
        while Path(self.directory, "loading").exists():
            time.sleep(0.02)

    def on_recv(self, port, records, tag):
        self.send_by("out", [n * n for n in records], tag)
"""
CONFIG = """
params: {directory: null}
actors:
  read: {run: "%s:Gated", with: {gate: "${directory}/gate"}, start: ready}
  square: {run: "model.py:Model", with: {directory: "${directory}"}, from: read, requires: [gpu]}
  write: {run: "iceflow.io:Lines", with: {path: "${directory}/out"}, from: square}
nodes:
  a: {actors: [read, write]}
  b: {labels: [gpu, big]}
"""


@pytest.fixture
def app(tmp_path, uri):
    with Squares(tmp_path, uri) as app:
        (tmp_path / "model.py").write_text(MODEL)
        (tmp_path / "app.yaml").write_text(CONFIG % app.target)
        app.target = str(tmp_path / "app.yaml")
        yield app


def test_a_step_awaits_its_label_and_the_source_awaits_the_step_which_moves_when_the_label_is_gone(app, tmp_path):
    (tmp_path / "loading").touch()
    app.allow(100)
    a = app.node("a", "--actors", "read,write", "--until-done", "--http", "127.0.0.1:0")
    refused = app.node("c", "--actors", "square")
    a.says("awaiting a node with the label 'gpu' to be granted square/1")
    assert "square/1, which requires the label 'gpu'" in refused.exits(2).log
    assert "waits for a node with the label 'gpu' to host square/1" in app.command("status").exits(0).out

    def page(path):
        with urllib.request.urlopen(re.search(r"http://127.0.0.1:\d+/", a.log)[0] + path) as response:
            return response.read().decode()

    until(lambda: any("--label gpu" in problem["message"] for problem in json.loads(page("health"))["problems"]))
    assert "--label gpu" in page("")

    b = app.node("b").says("hosting square/1")
    a.says("awaiting square/1 on node 'b' to start")
    status = until(lambda: (out := app.command("status").exits(0).out) and "big, gpu" in out and out)
    assert "The flow waits for square/1 to start, before it reads read/1." in status
    assert re.search(r"read/1 +a +waiting +0 +0 ", status)
    (tmp_path / "loading").unlink()
    app.writes(100)

    b.kill()
    config = tmp_path / "app.yaml"
    config.write_text(config.read_text().replace("[gpu, big]", "[big]"))
    b = app.node("b", "--until-done").says("square/1 (its node 'b' lacks the label 'gpu')")
    spare = app.node("spare", "--spare", "--label", "gpu", "--until-done")
    app.ends(200, a, b, spare)
    assert "hosting" not in b.log and hosts(a.report) == {"read/1": "a", "square/1": "spare", "write/1": "a"}


def test_a_bad_label_is_refused(app):
    assert "a label has up to 63 letters" in app.node("a", "--label", "gpu,big").exits(2).log
