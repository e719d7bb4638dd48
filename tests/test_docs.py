"""The manual runs, and its links lead somewhere."""

import os
import re
import subprocess
import sys
import sysconfig
from itertools import pairwise
from pathlib import Path

import pytest

from iceflow.cli.main import cli
from iceflow.config.target import bundled_apps, load_draft

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
# Every Python example of these pages runs as it stands. Those of other pages need a forwarder or files,
# and run among the tests of their topics.
SELF_CONTAINED = [
    "actors",
    "architecture",
    "collections",
    "columns",
    "coming-from",
    "connectors",
    "flows",
    "joins",
    "loops",
    "programs",
    "records",
    "settings",
    "testing",
    "time",
    "running",
]


def fenced(page):
    """The language and the text of each fenced block of a page, in order."""
    return re.findall(r"^```(\w*)\n(.*?)^```", (ROOT / page).read_text(), re.DOTALL | re.MULTILINE)


def blocks(page, language):
    return [text for kind, text in fenced(page) if kind == language]


def python_examples(page):
    """Each Python block with its output: the next fenced block if that is marked `text`, or else None."""
    return [
        (code, following if next_kind == "text" else None)
        for (kind, code), (next_kind, following) in pairwise([*fenced(page), ("", "")])
        if kind == "python"
    ]


@pytest.mark.parametrize("page", ["README.md", *(f"docs/{name}.md" for name in SELF_CONTAINED)])
def test_the_examples_run_and_print_what_the_page_shows(page, tmp_path):
    examples = python_examples(page)
    assert examples
    (tmp_path / "book.txt").write_text("to be or not to be\n")
    for code, shown in examples:
        done = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        if shown is not None:
            assert done.stdout == shown, code


def test_the_tutorial_runs_and_prints_what_it_shows(shell):
    page = "docs/tutorial.md"
    (code,) = blocks(page, "python")
    shell.write("sales.py", code)
    script = shell.write("tutorial.sh", "\n".join(["set -e", *blocks(page, "sh"), "wait"]))
    path = os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])
    out = shell.start("bash", script, env={"PATH": path}).finish().out
    results = [line for line in out.splitlines() if line.startswith(("hour,", "2026-"))]
    assert sorted(results) == sorted("".join(blocks(page, "text")).splitlines())


def test_the_config_page_shows_a_config_that_loads_and_what_check_prints(shell):
    (config,), (session,) = blocks("docs/config.md", "yaml"), blocks("docs/config.md", "console")
    assert load_draft(str(shell.write("app.yaml", config)), {"input": "-"}).program.graph.name == "word-count"
    command, _, shown = session.partition("\n")
    done = shell.iceflow(*command.split()[2:]).finish()
    assert done.out + done.err == shown


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_commands_in_examples_have_only_flags_that_exist(page):
    examples = "".join(text for language in ("sh", "console", "") for text in blocks(page, language))
    for line in re.findall(r"(?m)^(?:\w*\$)? *iceflow[ -]([a-z][^#|;&>\n]*)", examples.replace("\\\n", "")):
        command, words = cli, line.split()
        while hasattr(command, "commands"):
            command = command.commands[words.pop(0)]
        flags = {word for word in words if re.fullmatch(r"--?[a-z][a-z-]*", word)}
        assert flags <= {flag for option in command.params for flag in option.opts} | {"--help"}, line


@pytest.mark.parametrize("page", [*PAGES, *ROOT.glob("CONTRIBUTING.md")], ids=lambda page: page.name)
def test_links_lead_to_files_and_headings_that_exist(page):
    text = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.DOTALL)
    for file, heading in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / file if file else page
        assert target.exists(), file
        if heading:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert heading in [re.sub(r"[^\w -]", "", found).replace(" ", "-") for found in headings]


def test_the_readme_leads_to_every_page():
    readme = PAGES[0].read_text()
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme] == []


@pytest.mark.parametrize("app", bundled_apps())
def test_every_bundled_config_loads_and_is_described(app):
    needed = load_draft(app, {}).needed
    assert load_draft(app, dict.fromkeys(needed, "1")).program.graph.name == app
    assert f"| `{app}` |" in (ROOT / "docs/apps.md").read_text()


def test_every_file_in_configs_is_checked():
    """The apps are checked above."""
    files = {file.name for file in (ROOT / "configs").iterdir() if file.is_file()}
    assert files == {"__init__.py", *(f"{app}.yaml" for app in bundled_apps())}
