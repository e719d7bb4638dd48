"""Expanding a glob as the `glob` module does, but without passing over what cannot be looked at."""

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


class Match(NamedTuple):
    path: str
    status: os.stat_result
    is_link: bool


def expand(pattern: str, *, links_may_dangle: bool) -> list[Match]:
    """The regular files that match, sorted by name. A file with several names comes once, by preference not as a link.

    Raises `OSError` for a directory that cannot be read and for a link that leads nowhere, since either may hide input.
    """
    walk = _Walk(links_may_dangle)
    paths = walk.below(os.sep if os.path.isabs(pattern) else "", pattern.lstrip(os.sep).split(os.sep), frozenset())
    files: dict[tuple[int, int], Match] = {}
    for match in sorted(filter(None, map(walk.look_at, set(paths))), key=lambda match: (match.is_link, match.path)):
        if stat.S_ISREG(match.status.st_mode):
            files.setdefault((match.status.st_dev, match.status.st_ino), match)
    return sorted(files.values(), key=lambda match: match.path)


class _Walk:
    def __init__(self, links_may_dangle: bool) -> None:
        self._links_may_dangle = links_may_dangle

    def below(self, path: str, parts: list[str], ancestors: frozenset[tuple[int, int]]) -> Iterator[str]:
        """The names that the remaining parts of the pattern may match under `path`."""
        if not parts:
            yield path
        elif parts[0] == "**":
            yield from self._at_any_depth(path, parts, ancestors)
        elif glob.escape(name := _ESCAPED.sub(r"\1", parts[0])) == parts[0]:
            yield from self.below(os.path.join(path, name), parts[1:], ancestors)
        else:
            for name in fnmatch.filter((entry.name for entry in _entries(path)), parts[0]):
                if not name.startswith(".") or parts[0].startswith("."):
                    child = os.path.join(path, name)
                    if len(parts) == 1 or self.look_at(child):
                        yield from self.below(child, parts[1:], ancestors)

    def look_at(self, path: str) -> Match | None:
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
        return Match(path, status, is_link)

    def _at_any_depth(self, path: str, parts: list[str], ancestors: frozenset[tuple[int, int]]) -> Iterator[str]:
        directory = self.look_at(path or os.curdir)
        if directory is None or (key := (directory.status.st_dev, directory.status.st_ino)) in ancestors:
            return  # a link has led back to a directory above
        yield from self.below(path, parts[1:] or ["*"], ancestors)
        for entry in _entries(path):
            if not entry.name.startswith(".") and _is_directory(entry):
                yield from self.below(os.path.join(path, entry.name), parts, ancestors | {key})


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
