"""Interpreting a connector's `path` argument, which may name a file, a glob, a pipe or an inherited descriptor."""

import errno
import fnmatch
import glob
import os
import re
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple, TypeAlias

from iceflow.model.errors import ConfigError, InputError, nearest

PathArgument: TypeAlias = str | os.PathLike[str]

_STANDARD = {"/dev/stdin": 0, "/dev/stdout": 1, "/dev/stderr": 2}
_ESCAPED = re.compile(r"\[([*?[])\]")
_ABSENT = (errno.ENOENT, errno.ENOTDIR)


class GlobMatch(NamedTuple):
    """A file that a glob matches. If `path` is a symbolic link, `status` is that of its target."""

    path: str
    status: os.stat_result
    is_link: bool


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
    """Return the regular files that `path` names at present, sorted by name.

    A file with several names is returned once, if possible under a name that is not a link. An unreadable directory is
    an error, because it may hide input. So is a dangling link, unless the files are `awaited`.
    """
    pattern, walk = as_glob(path), _Walk(links_may_dangle=awaited)
    parts = (pattern or glob.escape(path)).lstrip(os.sep).split(os.sep)
    try:
        paths = set(walk.expand(os.sep if os.path.isabs(path) else "", parts, frozenset()))
        found = list(filter(None, map(walk.stat, paths)))
    except OSError as error:
        within = f", which {path} takes in" if pattern else ""
        raise InputError(f"cannot read {error.filename}{within}: {error.strerror}") from None
    files: dict[tuple[int, int], GlobMatch] = {}
    for match in sorted(found, key=lambda match: (match.is_link, match.path)):
        if stat.S_ISREG(match.status.st_mode):
            files.setdefault((match.status.st_dev, match.status.st_ino), match)
    return sorted(files.values(), key=lambda match: match.path)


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


class _Walk:
    """Walks the directories that a glob leads to. Unlike the `glob` module, it raises for what it cannot read."""

    def __init__(self, links_may_dangle: bool) -> None:
        self._links_may_dangle = links_may_dangle

    def expand(self, path: str, parts: list[str], ancestors: frozenset[tuple[int, int]]) -> Iterator[str]:
        """Yield the paths under `path` that the remaining `parts` of the pattern may match."""
        if not parts:
            yield path
        elif parts[0] == "**":
            yield from self._at_any_depth(path, parts, ancestors)
        elif glob.escape(name := _ESCAPED.sub(r"\1", parts[0])) == parts[0]:
            yield from self.expand(os.path.join(path, name), parts[1:], ancestors)
        else:
            for name in fnmatch.filter((entry.name for entry in _entries(path)), parts[0]):
                if not name.startswith(".") or parts[0].startswith("."):
                    child = os.path.join(path, name)
                    if len(parts) == 1 or self.stat(child):
                        yield from self.expand(child, parts[1:], ancestors)

    def stat(self, path: str) -> GlobMatch | None:
        """Return the status of `path`, following a link, or None if there is no such file."""
        is_link = False
        try:
            status = os.lstat(path)
            if is_link := stat.S_ISLNK(status.st_mode):
                status = os.stat(path)
        except OSError as error:
            if error.errno not in _ABSENT:
                raise
            if is_link and not self._links_may_dangle:
                fault = f"it is a link to {os.readlink(path)}, which does not exist; mend the link or remove it"
                raise OSError(error.errno, fault, path) from None
            return None
        return GlobMatch(path, status, is_link)

    def _at_any_depth(self, path: str, parts: list[str], ancestors: frozenset[tuple[int, int]]) -> Iterator[str]:
        """Expand a leading `**`. `ancestors` has the device and inode of each directory that it has entered."""
        directory = self.stat(path or os.curdir)
        if directory is None or (key := (directory.status.st_dev, directory.status.st_ino)) in ancestors:
            return  # a link has led back to a directory above
        yield from self.expand(path, parts[1:] or ["*"], ancestors)
        for entry in _entries(path):
            if not entry.name.startswith(".") and _is_directory(entry):
                yield from self.expand(os.path.join(path, entry.name), parts, ancestors | {key})


def _entries(directory: str) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(directory or os.curdir) as entries:
            return list(entries)
    except OSError as error:
        if error.errno in _ABSENT:
            return []
        raise


def _is_directory(entry: os.DirEntry[str]) -> bool:
    try:
        return entry.is_dir()
    except OSError as error:
        if error.errno == errno.ELOOP:
            return False
        raise
