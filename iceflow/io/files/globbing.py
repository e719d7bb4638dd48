"""Expanding a glob. Unlike the `glob` module, this reports what it cannot read, so no input is silently left out."""

import errno
import fnmatch
import glob
import os
import re
import stat
from collections.abc import Iterator
from typing import NamedTuple

_ESCAPED = re.compile(r"\[([*?[])\]")
_ABSENT = (errno.ENOENT, errno.ENOTDIR)


class GlobMatch(NamedTuple):
    """A file that a glob matches. If `path` is a symbolic link, `status` is that of its target."""

    path: str
    status: os.stat_result
    is_link: bool


def expand(pattern: str, *, links_may_dangle: bool) -> list[GlobMatch]:
    """Return the regular files that match, sorted by name.

    A file with several names is returned once, if possible under a name that is not a link. An unreadable directory or
    a dangling link raises `OSError`, because either may hide input.
    """
    walk = _Walk(links_may_dangle)
    paths = walk.expand(os.sep if os.path.isabs(pattern) else "", pattern.lstrip(os.sep).split(os.sep), frozenset())
    files: dict[tuple[int, int], GlobMatch] = {}
    for match in sorted(filter(None, map(walk.stat, set(paths))), key=lambda match: (match.is_link, match.path)):
        if stat.S_ISREG(match.status.st_mode):
            files.setdefault((match.status.st_dev, match.status.st_ino), match)
    return sorted(files.values(), key=lambda match: match.path)


class _Walk:
    """Walks the directories that a pattern leads to."""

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
