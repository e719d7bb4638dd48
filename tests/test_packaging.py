"""What users install is whole, and works away from the checkout."""

import ast
import importlib.metadata
import shutil
import subprocess
import sys
import sysconfig
import tomllib
import zipfile
from collections import Counter
from pathlib import Path

import pytest
from build import ProjectBuilder, check_dependency
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.support.runs import ROOT, counts_in

PACKAGES = {"iceflow": "iceflow", "apps": "iceflow/apps", "configs": "iceflow/configs", "testbed": "iceflow/testbed"}
NOT_FROM_PIP = {"minindn", "mininet"}  # the testbed uses them where they are installed


def builds_offline():
    """Whether this environment's setuptools will do, so that a build needs no registry."""
    needs = ProjectBuilder(ROOT).build_system_requires
    return not any(missing for needed in needs for missing in check_dependency(needed))


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """Built from the source distribution."""
    tree = tmp_path_factory.mktemp("tree")
    for directory in PACKAGES:
        shutil.copytree(ROOT / directory, tree / directory, ignore=shutil.ignore_patterns("__pycache__"))
    for file in filter(Path.is_file, ROOT.glob("[!.]*")):
        shutil.copy(file, tree)
    command = [sys.executable, "-m", "build"]
    if builds_offline():
        command.append("--no-isolation")
    build = subprocess.run(command, cwd=tree, capture_output=True, text=True)
    assert build.returncode == 0, build.stdout + build.stderr
    (built,) = tree.glob("dist/*.whl")
    return built


def test_the_wheel_holds_every_file_of_the_package_and_nothing_else(wheel):
    tree = wheel.parents[1]
    sources = {
        f"{home}/{file.relative_to(tree / directory)}"
        for directory, home in PACKAGES.items()
        for file in (tree / directory).rglob("*")
        if file.is_file() and file.suffix != ".md"
    }
    with zipfile.ZipFile(wheel) as archive:
        assert {name for name in archive.namelist() if ".dist-info/" not in name} == sources


def test_the_wheel_is_typed_and_carries_its_licence(wheel):
    with zipfile.ZipFile(wheel) as archive:
        assert "iceflow/py.typed" in archive.namelist()
        (info,) = {name.partition("/")[0] for name in archive.namelist() if ".dist-info/" in name}
        assert b"License-Expression: Apache-2.0\n" in archive.read(f"{info}/METADATA")
        assert archive.read(f"{info}/licenses/LICENSE") == (ROOT / "LICENSE").read_bytes()


def test_the_dependencies_are_what_the_wheel_imports(wheel):
    with zipfile.ZipFile(wheel) as archive:
        trees = [ast.parse(archive.read(name)) for name in archive.namelist() if name.endswith(".py")]
    nodes = [node for tree in trees for node in ast.walk(tree)]
    modules = {node.module for node in nodes if isinstance(node, ast.ImportFrom) and not node.level}
    modules |= {alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names}
    outside = {module.partition(".")[0] for module in modules} - sys.stdlib_module_names - {"iceflow"} - NOT_FROM_PIP
    providers = importlib.metadata.packages_distributions()
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = [line for extra, lines in project["optional-dependencies"].items() if extra != "dev" for line in lines]
    assert {canonicalize_name(providers[module][0]) for module in outside} == {
        canonicalize_name(Requirement(line).name) for line in project["dependencies"] + extras
    }


def git_url(wheel, directory):
    """A repository of the sources that the wheel was built from."""
    git = ["git", "--git-dir", directory / "iceflow.git", "--work-tree", wheel.parents[1]]
    author = ["-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"]
    subprocess.run(["git", "init", "--quiet", "--bare", directory / "iceflow.git"], check=True)
    subprocess.run([*git, "add", "pyproject.toml", "README.md", "LICENSE", *PACKAGES], cwd=wheel.parents[1], check=True)
    subprocess.run([*git, *author, "commit", "--quiet", "--no-verify", "--message", "Sources"], check=True)
    return f"git+{(directory / 'iceflow.git').as_uri()}"


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_an_installed_copy_counts_words_outside_the_checkout(shell, wheel, origin):
    if origin == "git" and not shutil.which("git"):
        pytest.skip("git is not installed")
    home = shell.directory / "venv"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", home], check=True)
    python = home / "bin/python"
    # It borrows the dependencies. A directory added so brings none of its own .pth files, and so not the checkout.
    (site,) = home.glob("lib/*/site-packages")
    (site / "borrowed.pth").write_text("\n".join({sysconfig.get_path("purelib"), sysconfig.get_path("platlib")}))
    options = ["--no-deps", "--ignore-installed", *(["--no-index", "--no-build-isolation"] if builds_offline() else [])]
    source = wheel if origin == "wheel" else git_url(wheel, shell.directory)
    subprocess.run([python, "-m", "pip", "install", "--quiet", *options, source], cwd=home, check=True)

    def output(*command):
        return shell.start(*command, env={"PYTHONPATH": ""}).finish().out

    demo = Path(output(python, "-c", "import iceflow.apps; print(iceflow.apps.__path__[0])").strip(), "demo.txt")
    assert demo.is_relative_to(home)
    rows = output(home / "bin/iceflow", "run", "word-count", "-p", f"input={demo}", "--workers", 2)
    assert counts_in(rows) == Counter(demo.read_text(encoding="utf-8").split())
    assert output(home / "bin/iceflow-node", "--version").startswith("iceflow ")


def test_every_requirement_is_pinned_to_a_version_that_it_allows():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    lines = [line for line in (ROOT / "constraints.txt").read_text().splitlines() if not line.startswith("#")]
    pinned = [pin for pin in map(Requirement, lines) if pin.marker is None or pin.marker.evaluate()]
    pins = {canonicalize_name(pin.name): str(pin.specifier).removeprefix("==") for pin in pinned}
    for requirement in map(Requirement, project["dependencies"] + project["optional-dependencies"]["dev"]):
        assert pins[canonicalize_name(requirement.name)] in requirement.specifier
