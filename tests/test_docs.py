"""The manual runs, and its links lead somewhere."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from iceflow.node.target import bundled_apps, load_draft

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


@pytest.mark.parametrize(
    "page", ["README.md", "docs/flows.md", "docs/actors.md", "docs/loops.md", "docs/programs.md", "docs/collections.md"]
)
def test_the_examples_run(page, tmp_path):
    examples = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    assert examples
    (tmp_path / "book.txt").write_text("to be or not to be\n")
    for example in examples:
        done = subprocess.run([sys.executable, "-c", example], cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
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
