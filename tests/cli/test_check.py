"""`iceflow check`, and what all commands share."""

import os
import subprocess
import sys
from importlib.metadata import version

import click
import pytest

from iceflow.cli.main import cli, execute
from iceflow.model.errors import ConfigError, FlowError
from tests.test_docs import blocks


@pytest.fixture
def iceflow(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda *arguments: (execute(cli, "iceflow", list(arguments)), *capsys.readouterr())


def test_check_prints_the_graph_and_touches_no_file(iceflow, tmp_path):
    (tmp_path / "a=b").touch()
    code, out, err = iceflow("check", "word-count", "-p", "input=a=b", "-p", "output=out")
    assert (code, err) == (0, "")
    assert out.splitlines()[0] == "word-count: 4 actors, 5 instances"
    assert "word-count x1..4 Count from lines-to-words (keyed_partition)" in " ".join(out.split())
    assert "still needed" not in out
    assert os.listdir() == ["a=b"]


def test_missing_parameters_are_listed_and_the_rest_is_checked(iceflow):
    code, out, _ = iceflow("check", "word-count")
    assert (code, out.splitlines()[-1]) == (0, "still needed: -p input=...")
    code, _, err = iceflow("check", "word-count", "-p", "output=none/out")
    assert (code, err) == (2, "iceflow: actor 'collect-results': cannot write none/out: there is no directory none\n")


def test_an_app_that_takes_either_of_two_inputs_lists_both(iceflow):
    code, out, _ = iceflow("check", "components")
    assert (code, out.splitlines()[-1]) == (0, "still needed: -p changes=... or -p edges=...")
    code, _, err = iceflow("run", "components")
    assert code == 2 and err.endswith("is missing; add -p changes=... or -p edges=...\n")


def test_a_python_file_is_not_built_without_its_parameters(iceflow, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "unbuilt.py").write_text("def build(edges: str):\n    raise RuntimeError")
    code, out, _ = iceflow("check", "unbuilt.py")
    assert (code, out.splitlines()[-1]) == (0, "still needed: -p edges=...")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["check", "word-count", "-p", "input=gone"], "iceflow: actor 'text-to-lines': there is no file gone"),
        (["check", "word-count", "-p", "input"], "is not KEY=VALUE"),
        (["check", "word-count", "-p", "input=a", "-p", "input=b"], "given twice"),
        (["check"], "TARGET"),
        (["chekc"], "No such command"),
    ],
)
def test_bad_usage_exits_with_2(iceflow, arguments, message):
    code, out, err = iceflow(*arguments)
    assert (code, out) == (2, "")
    assert message in err


@pytest.mark.parametrize(
    ("arguments", "hinted"),
    [
        ("run word-count book.txt", True),
        ("run word-count --input book.txt", True),
        ("check word-count input=book.txt", True),
        ("run word-count --workers 0", False),
        ("status /a --input book.txt", False),
    ],
)
def test_a_parameter_that_is_given_without_p_gets_a_hint(iceflow, arguments, hinted):
    code, _, err = iceflow(*arguments.split())
    assert (code, "write -p KEY=VALUE" in err) == (2, hinted)


@pytest.mark.parametrize(
    ("error", "code", "message"),
    [(ConfigError("a"), 2, "iceflow: a\n"), (FlowError("b"), 1, "iceflow: b\n"), (KeyboardInterrupt(), 130, "")],
)
def test_each_kind_of_ending_has_its_exit_code(capsys, error, code, message):
    @click.command()
    def fail():
        raise error

    assert (execute(fail, "fail", []), capsys.readouterr().err) == (code, message)


def test_version(iceflow):
    assert iceflow("--version") == (0, f"iceflow {version('iceflow')}\n", "")


def test_help_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "iceflow", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "check" in done.stdout
    assert "click" in imported
    assert not imported & {"asyncio", "cryptography", "msgpack", "ndn", "pycrdt", "yaml"}


def test_a_closed_standard_output_ends_quietly():
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-m", "iceflow", "check", "word-count"]
    done = subprocess.run(command, stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (done.returncode, done.stderr) == (0, b"")


def test_check_shows_what_steps_require_and_what_nodes_have(iceflow, tmp_path):
    (tmp_path / "app.yaml").write_text(
        """
        actors:
          read: {run: "iceflow.io:Lines", with: {path: "-"}, start: ready, requires: [camera]}
          write: {run: "iceflow.io:Lines", with: {path: "-"}, from: read, requires: [gpu, disk]}
        nodes:
          a: {actors: [read, write], labels: camera}
          b: {labels: [gpu, disk]}
        """
    )
    code, out, _ = iceflow("check", "app.yaml")
    read, write, a, b = out.splitlines()[1:]
    assert code == 0 and read.endswith("starts when all is ready; requires camera")
    assert write.endswith("from read (direct); requires disk, gpu")
    assert a == "node a: read/1, write/1; has camera; needs --label disk --label gpu"
    assert b == "node b: any actors; has disk, gpu"
    (tmp_path / "app.yaml").write_text((tmp_path / "app.yaml").read_text().replace("labels: camera", "labels: [a b]"))
    code, _, err = iceflow("check", "app.yaml")
    assert code == 2 and "app.yaml:6" in err and "a label has" in err


def test_the_manuals_example_of_labels_loads(iceflow, tmp_path):
    for language, word, file in (("python", "class Capture", "people.py"), ("yaml", "requires", "people.yaml")):
        (tmp_path / file).write_text(next(text for text in blocks("docs/edge.md", language) if word in text))
    code, out, _ = iceflow("check", "people.yaml")
    assert code == 0 and "requires gpu" in out
