"""Interpreting a connector's `path` argument, which may name a file, a glob, a pipe or an inherited descriptor."""

import glob
import os
import re
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeAlias

from iceflow.io.files.globbing import GlobMatch, expand
from iceflow.model.errors import ConfigError, InputError, nearest

PathArgument: TypeAlias = str | os.PathLike[str]

_STANDARD = {"/dev/stdin": 0, "/dev/stdout": 1, "/dev/stderr": 2}


def path_text(path: PathArgument) -> str:
    """Validate the argument, and expand a leading `~` unless a file has that very name."""
    text = os.fspath(path) if isinstance(path, str | os.PathLike) else None
    if not isinstance(text, str) or not text or "\0" in text:
        raise ConfigError(f"`path` is the name of a file, a glob or '-', not {path!r}")
    return text if os.path.lexists(text) else os.path.expanduser(text)


def descriptor(path: str, dash: int) -> int | None:
    """Return the inherited descriptor that `path` names, or None. `dash` is the descriptor that `-` means."""
    if match := re.fullmatch(r"/(?:dev|proc/self)/fd/([0-9]{1,9})", path):
        return int(match[1])
    return dash if path == "-" else _STANDARD.get(path)


def input_name(path: str) -> str:
    return "standard input" if path == "-" else path


def input_mode(path: str) -> int:
    fd = descriptor(path, 0)
    return os.stat(path if fd is None else fd).st_mode


def open_input(path: str) -> int:
    """Return a new descriptor, which the caller must close. This does not wait for a named pipe to have a writer."""
    fd = descriptor(path, 0)
    return os.open(path, os.O_RDONLY | os.O_NONBLOCK) if fd is None else os.dup(fd)


def as_glob(path: str) -> str | None:
    """Return `path` as a glob pattern, or None if it is not one.

    A file or a leading directory that exists is taken literally, even if its name has wildcard characters.
    """
    if descriptor(path, 0) is not None or os.path.lexists(path):
        return None
    literal = os.path.dirname(path)
    while literal and not os.path.isdir(literal):
        literal = os.path.dirname(literal)
    rest = path[len(literal) :]
    return None if glob.escape(rest) == rest else glob.escape(literal) + rest


def matches(path: str, *, awaited: bool = False) -> list[GlobMatch]:
    """Return the regular files that `path` names at present, sorted. With `awaited`, a dangling link is no error."""
    pattern = as_glob(path)
    try:
        return expand(pattern or glob.escape(path), links_may_dangle=awaited)
    except OSError as error:
        within = f", which {path} takes in" if pattern else ""
        raise InputError(f"cannot read {error.filename}{within}: {error.strerror}") from None


def find_inputs(path: str) -> list[str]:
    """Return the file or stream that `path` names, or the files that it matches. Raise unless all are readable."""
    found = [path]
    if descriptor(path, 0) is None and not os.path.exists(path):
        try:
            found = [match.path for match in matches(path)]
        except InputError as error:
            raise ConfigError(str(error)) from None
        if not found:
            raise ConfigError(
                f"no file matches {path}" if as_glob(path) else f"there is no file {path}{similar_name_hint(path)}"
            )
    for name in found:
        try:
            mode = input_mode(name)
        except OSError as error:
            raise ConfigError(f"cannot read {input_name(name)}: {error.strerror}") from None
        if stat.S_ISDIR(mode):
            raise ConfigError(f"{input_name(name)} is a directory; name a file, or a glob such as '{Path(name, '*')}'")
        if descriptor(name, 0) is None and not os.access(name, os.R_OK):
            raise ConfigError(f"cannot read {name}: Permission denied")
    return found


@contextmanager
def os_errors_explained(doing: str) -> Iterator[None]:
    """Turn an `OSError` into an `InputError` that says what was being done. A broken pipe is passed on as it is."""
    try:
        yield
    except BrokenPipeError:
        raise
    except OSError as error:
        raise InputError(f"cannot {doing}: {error.strerror or error}") from None


def similar_name_hint(path: str) -> str:
    """Return the end of a message about a missing file, which suggests a file with a similar name if there is one."""
    directory, name = os.path.split(path)
    try:
        names = os.listdir(directory or ".")
    except OSError:
        return ""
    hint = nearest(name, names[:1000])
    return f"; {hint}" if hint.endswith("?") else ""
