import sys
from pathlib import Path

import pytest

from iceflow.config.draft import parse_actor_list
from iceflow.config.target import bundled_apps, load_draft, load_target
from iceflow.model.errors import ConfigError

JOB = """\
from __future__ import annotations
import iceflow as ice

def build(input: str, rounds: int, damping: float = 0.85, loud: bool = False, limit: int | None = None, n=1,
          key=lambda record: record):
    flow = ice.Flow("job")
    flow.source(ice.io.Lines(input)).map(key, name="step", instances=rounds)
    return flow
"""


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("job.py").write_text(JOB)
    yield
    sys.modules.pop("job", None)


@pytest.mark.parametrize("app", bundled_apps())
def test_every_bundled_app_loads(app):
    needed = load_draft(app, {}).needed
    assert load_target(app, dict.fromkeys(needed, "1")).app == app


def test_word_count_is_the_four_actors_and_a_file_of_its_name_does_not_hide_it():
    Path("word-count").mkdir()
    target = load_target("word-count", {"input": "007"})
    assert list(target.program.graph.actors) == ["text-to-lines", "lines-to-words", "word-count", "collect-results"]
    assert target.program.graph.params["text-to-lines.path"] == "'007'"
    assert target.nodes == {}


def test_builds_parameters_are_converted_and_are_the_same_in_every_process():
    target = load_target("job.py", {"input": "007", "rounds": "2", "loud": "false", "limit": "5", "n": "3"})
    assert target.app == "job"
    assert target.program.graph.params == {
        "input": "'007'",
        "rounds": "2",
        "damping": "0.85",
        "loud": "False",
        "limit": "5",
        "n": "3",
        "key": "'<lambda>'",
    }


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({}, r"job.py:4: the parameters input, rounds are missing; add -p input=... -p rounds=..."),
        ({"ronuds": "1"}, r"job.py:4: .*did you mean 'rounds'"),
        ({"rounds": "two"}, r"job.py:4: parameter 'rounds' must be a whole number, not 'two'"),
        ({"loud": "1"}, r"job.py:4: parameter 'loud' must be true or false"),
        ({"n": "x"}, r"job.py:4: parameter 'n' must be a whole number"),
        ({"input": "a", "rounds": "0"}, r"job.py:7: `instances` of 'step' must be"),
    ],
)
def test_mistakes_in_parameters_name_the_line(params, message):
    with pytest.raises(ConfigError, match=f"^{message}"):
        load_target("job.py", params)


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("x = 1", "job.py:1: this file defines no function `build`"),
        ("x = 1\ndef build(:", "job.py:2: SyntaxError"),
        ("import sys\nsys.exit(3)", "job.py:2: SystemExit"),
        ("\ndef build(): pass", "job.py:2: `build` must return its ice.Flow, not NoneType"),
        ("import json\ndef build():\n    json.loads('')", "job.py:3: JSONDecodeError"),
        ("import iceflow\ndef build():\n    return iceflow.Flow('a')", "job.py:2: flow 'a' is empty"),
    ],
)
def test_mistakes_in_the_file_name_the_users_line(code, message):
    Path("job.py").write_text(code)
    with pytest.raises(ConfigError, match=f"^{message}"):
        load_target("job.py", {})


@pytest.mark.parametrize(
    ("target", "message"),
    [("wordcount", "did you mean 'word-count'"), ("gone.yaml", "there is no file gone.yaml"), (".", "is a directory")],
)
def test_a_target_that_is_not_there(target, message):
    with pytest.raises(ConfigError, match=message):
        load_target(target, {})


@pytest.fixture
def graph():
    return load_target("word-count", {"input": "-"}).program.graph


def test_an_actor_list_names_actors_and_single_instances(graph):
    found = parse_actor_list(graph, ["lines-to-words, word-count/4", "lines-to-words/2"])
    assert list(map(str, found)) == ["lines-to-words/1", "lines-to-words/2", "word-count/4"]


@pytest.mark.parametrize(
    ("item", "message"),
    [("word-cuont/1", "did you mean 'word-count'"), *((f"word-count/{n}", "are 1 to 4") for n in ("0", "5", "x", ""))],
)
def test_an_actor_list_refuses_what_the_graph_lacks(graph, item, message):
    with pytest.raises(ConfigError, match=message):
        parse_actor_list(graph, [item])


SCRIPT = """\
import iceflow as ice
flow = ice.Flow("script")
numbers = flow.source(ice.io.Items([1]))
numbers.sink(ice.io.Lines("out.txt"))
"""


@pytest.mark.parametrize("call", ["flow.run(workers=2)", "numbers.collect()", "ice.program(lambda flow: None).run()"])
def test_a_script_that_runs_its_flow_is_refused_before_anything_runs(call):
    Path("job.py").write_text(SCRIPT + call)
    with pytest.raises(ConfigError, match=r"job\.py:5: this file runs its flow when it is imported.*`python job\.py`"):
        load_target("job.py", {})
    assert not Path("out.txt").exists()


def test_a_build_that_runs_its_flow_is_refused_before_anything_runs():
    Path("job.py").write_text(SCRIPT + "def build():\n    flow.run()")
    with pytest.raises(ConfigError, match=r"job\.py:6: `build` runs a flow"):
        load_target("job.py", {})
    assert not Path("out.txt").exists()


def test_a_call_under_a_main_guard_leaves_the_script_a_target():
    Path("job.py").write_text(SCRIPT + "def build():\n    return flow\nif __name__ == '__main__':\n    build().run()")
    assert load_target("job.py", {}).app == "script"
