"""Imports and calls the user's Python, and turns each failure into one message with the user's file and line."""

import importlib
import importlib.util
import os
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from types import ModuleType
from typing import Any

from iceflow.api.runner import only_importing
from iceflow.model.errors import ConfigError, IceFlowError, nearest
from iceflow.model.secrets.redaction import redact_quoted

_PACKAGE = str(Path(__file__).parents[1]) + os.sep
_LIBRARIES = (_PACKAGE, os.path.dirname(os.__file__) + os.sep, "<")  # code in these places is not the user's
_directories = ContextVar[set[Path]]("directories")


def load_file(path: Path) -> ModuleType:
    """Run a file as a module, unless that has been done already, and return the module.

    The module gets the name by which files beside it would import it. If that name is taken, underscores are added.
    """
    if not path.is_file():
        raise ConfigError(f"there is no file {path}")
    file = str(path.resolve())
    allow_imports_from(Path(file).parent)
    name = path.stem.replace(".", "_")
    while _origin(name) not in (None, file):
        name += "_"
    if name in sys.modules:
        return sys.modules[name]
    spec = importlib.util.spec_from_file_location(name, file)
    assert spec is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        with blamed(str(path)), only_importing(str(path)):
            exec(compile(path.read_bytes(), file, "exec", dont_inherit=True), vars(module))
    except BaseException:
        del sys.modules[name]
        raise
    return module


def load_object(reference: str, directory: Path) -> Any:
    """Return the object that `module:Name` or `file.py:Name` names. A file is relative to `directory`."""
    home, _, name = reference.rpartition(":")
    if not home or not name:
        raise ConfigError(f"{reference!r} must be module:Name or file.py:Name, as in iceflow.io:Lines")
    found: Any = load_file(directory / home) if home.endswith(".py") else _import(home, directory)
    for part in name.split("."):
        with blamed(home):
            known = hasattr(found, part)
        if not known:
            names = getattr(found, "__all__", None) or [n for n in dir(found) if not n.startswith("_")]
            raise ConfigError(f"{home} has no {part!r}; {nearest(part, names)}")
        found = getattr(found, part)
    return found


def allow_imports_from(directory: Path) -> None:
    """Add a directory at the end of the search path, where a user's `queue.py` cannot replace the real one."""
    if (entry := str(directory.resolve())) not in sys.path:
        sys.path.append(entry)
    importlib.invalidate_caches()
    _directories.get(set()).add(Path(entry))


@contextmanager
def noting_directories() -> Iterator[set[Path]]:
    """Give a set that collects the directories from which the block loads the user's code."""
    token = _directories.set(set())
    try:
        yield _directories.get()
    finally:
        _directories.reset(token)


@contextmanager
def blamed(fallback: str) -> Iterator[None]:
    """Turn any failure into a `ConfigError` that names the innermost line of the user's code, or else `fallback`."""
    try:
        yield
    except KeyboardInterrupt:
        raise
    except BaseException as error:
        frames = [
            (frame.f_code.co_filename, line)
            for frame, line in traceback.walk_tb(error.__traceback__)
            if not frame.f_code.co_filename.startswith(_LIBRARIES) and "site-packages" not in frame.f_code.co_filename
        ]
        text = str(error)
        if isinstance(error, SyntaxError) and error.filename and error.lineno:
            frames, text = [(error.filename, error.lineno)], error.msg
        where = f"{short_path(frames[-1][0])}:{frames[-1][1]}" if frames else fallback
        cause = text if isinstance(error, IceFlowError) else f"{type(error).__name__}: {redact_quoted(text)}"
        raise ConfigError(f"{where}: {cause}" if where else cause) from error


def short_path(file: str) -> str:
    return file.removeprefix(os.getcwd() + os.sep)


def _import(name: str, directory: Path) -> ModuleType:
    if not name.startswith("iceflow."):
        allow_imports_from(directory)
    with blamed(name), only_importing(f"-m {name}"):
        try:
            return importlib.import_module(name)
        except ModuleNotFoundError as error:
            if not f"{name}.".startswith(f"{error.name}."):
                raise
    raise ConfigError(f"there is no module {name!r}; install it, or name a file beside the config as file.py:Name")


def _origin(name: str) -> str | None:
    """Return the file that `import name` would load, or None if the import would fail."""
    if name in sys.modules:
        return os.path.realpath(getattr(sys.modules[name], "__file__", None) or "")
    spec = importlib.util.find_spec(name)
    return None if spec is None else os.path.realpath(spec.origin or "")
