"""What a `path` argument means: a file, a glob, a pipe or an inherited descriptor."""

import glob
import os
import re
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeAlias

from iceflow.io.files.globbing import Match, expand
from iceflow.model.errors import ConfigError, InputError, nearest

PathArgument: TypeAlias = str | os.PathLike[str]

_STANDARD = {"/dev/stdin": 0, "/dev/stdout": 1, "/dev/stderr": 2}


def path_text(path: PathArgument) -> str:
    text = os.fspath(path) if isinstance(path, str | os.PathLike) else None
    if not isinstance(text, str) or not text or "\0" in text:
        raise ConfigError(f"`path` is the name of a file, a glob or '-', not {path!r}")
    return text if os.path.lexists(text) else os.path.expanduser(text)


def descriptor(path: str, dash: int) -> int | None:
    """The open descriptor that `path` stands for, if any. `dash` is the one that `-` means."""
    if match := re.fullmatch(r"/(?:dev|proc/self)/fd/([0-9]{1,9})", path):
        return int(match[1])
    return dash if path == "-" else _STANDARD.get(path)


def input_name(path: str) -> str:
    return "standard input" if path == "-" else path


def input_mode(path: str) -> int:
    fd = descriptor(path, 0)
    return os.stat(path if fd is None else fd).st_mode


def open_input(path: str) -> int:
    """A descriptor that the caller must close. Does not wait for a named pipe's writer."""
    fd = descriptor(path, 0)
    return os.open(path, os.O_RDONLY | os.O_NONBLOCK) if fd is None else os.dup(fd)


def as_glob(path: str) -> str | None:
    """The glob that `path` is, if any. A file, or a leading directory, that exists is taken as it is spelled."""
    if descriptor(path, 0) is not None or os.path.lexists(path):
        return None
    literal = os.path.dirname(path)
    while literal and not os.path.isdir(literal):
        literal = os.path.dirname(literal)
    rest = path[len(literal) :]
    return None if glob.escape(rest) == rest else glob.escape(literal) + rest


def matches(path: str, *, awaited: bool = False) -> list[Match]:
    """The regular files that `path` stands for now, sorted. If files are `awaited`, so is the target of a link."""
    pattern = as_glob(path)
    try:
        return expand(pattern or glob.escape(path), links_may_dangle=awaited)
    except OSError as error:
        within = f", which {path} takes in" if pattern else ""
        raise InputError(f"cannot read {error.filename}{within}: {error.strerror}") from None


def find_inputs(path: str) -> list[str]:
    """One file or stream, or else the regular files that a glob matches, sorted. Each can be read."""
    found = [path]
    if descriptor(path, 0) is None and not os.path.exists(path):
        try:
            found = [match.path for match in matches(path)]
        except InputError as error:
            raise ConfigError(str(error)) from None
        if not found:
            raise ConfigError(
                f"no file matches {path}" if as_glob(path) else f"there is no file {path}{neighbour(path)}"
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
def explained(doing: str) -> Iterator[None]:
    """Turn a failure of the system into an `InputError`. A reader that went away is not a failure."""
    try:
        yield
    except BrokenPipeError:
        raise
    except OSError as error:
        raise InputError(f"cannot {doing}: {error.strerror or error}") from None


def neighbour(path: str) -> str:
    """The end of a message about a missing file: one with a similar name, if there is one."""
    directory, name = os.path.split(path)
    try:
        names = os.listdir(directory or ".")
    except OSError:
        return ""
    hint = nearest(name, names[:1000])
    return f"; {hint}" if hint.endswith("?") else ""
