"""The examples in the manual's pages on connectors and configs work."""

import re

import iceflow as ice
from iceflow.cli.main import cli, execute
from iceflow.node.target import load_target
from tests.io.harness import FakeContext, read_with_a_crash_after_every_commit


def examples(pytestconfig, page, language):
    return re.findall(f"```{language}\n(.*?)```", (pytestconfig.rootpath / "docs" / page).read_text(), re.DOTALL)


def test_the_example_source_resumes(pytestconfig):
    names = {"ice": ice, "flow": ice.Flow("example"), "parse": str}
    for code in examples(pytestconfig, "connectors.md", "python"):
        exec(code, names)
    assert read_with_a_crash_after_every_commit(names["Countdown"](2500), FakeContext()) == list(range(2500, 0, -1))


def test_the_example_config_places_every_instance(pytestconfig, tmp_path):
    (tmp_path / "app.yaml").write_text(*examples(pytestconfig, "config.md", "yaml"))
    target = load_target(str(tmp_path / "app.yaml"), {"input": "-"})
    assert sorted(instance for ids in target.nodes.values() for instance in ids) == sorted(target.program.graph.ids)


def test_check_prints_what_the_manual_shows(pytestconfig, capsys):
    command, _, shown = examples(pytestconfig, "config.md", "console")[0].partition("\n")
    assert execute(cli, "iceflow", command.split()[2:]) == 0
    assert capsys.readouterr().out == shown
