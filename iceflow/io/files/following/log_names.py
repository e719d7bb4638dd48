"""Telling from their names which log files belong together, and which of them came later."""

import os
import re
from collections.abc import Collection

_DATE_AT_END = re.compile(r"[-_]?(19|20)[0-9]{2}[-_]?[01][0-9][-_]?[0-3][0-9][-_T0-9:]*$")
_DATE = re.compile(
    r"(?<![0-9])(?:19|20)[0-9]{2}"
    r"(?:[-_./]?(?:0[1-9]|1[0-2])[-_./]?[0-3][0-9](?:[-_./T ]?[0-2][0-9](?:[-_:.]?[0-5][0-9]){0,2})?"
    r"|[-_./](?:0[1-9]|1[0-2]))(?![0-9])"
)
_BACKUP_MARKS = ("~", ".bak", ".orig")
_COMPRESSED_SUFFIX = re.compile(r"\.(gz|bz2|xz|zst)$")
_ROTATION_MARK = re.compile(r"([-._][-_.0-9T:]+|[-._](old|bak))$|\.[0-9]+(?=\.[^./]+$)")


def stem_of(path: str) -> str:
    """Return the part of a path that rotation leaves unchanged.

    That is `logs/app` for `logs/app.log`, `logs/app.log.1` and `logs/app-2026-01-31.log`.
    """
    directory, name = os.path.split(path)
    return os.path.join(directory, _DATE_AT_END.sub("", name[:1] + name[1:].partition(".")[0]))


def uncompressed_name(path: str) -> str:
    return _COMPRESSED_SUFFIX.sub("", path)


def is_rotation_of(name: str, original: str) -> bool:
    """Return whether rotation could give `original` this name, as `app.log` becomes `app.log.1` or `app.log.gz`.

    An inserted date counts too, as in `app-2026-01-31.log`.
    """
    return name != original and (name.startswith(original) or _undated(uncompressed_name(name)) == original)


def is_numbered_rotation_of(name: str, original: str) -> bool:
    """Return whether `name` is `original` with a number or a date added, and perhaps compressed."""
    plain = uncompressed_name(name)
    is_numbered = re.fullmatch(re.escape(original) + "[-._][-_0-9]+", plain) is not None
    return is_numbered or (plain != original and _undated(plain) == original)


def is_backup(path: str, original: str) -> bool:
    """Return whether `path` has a name that editors give to the previous version of the file named `original`."""
    return path.endswith(_BACKUP_MARKS) and os.path.basename(path) in [original + end for end in _BACKUP_MARKS]


def differ_only_in_date(one: str, other: str) -> bool:
    return one != other and _DATE.sub("\0", uncompressed_name(one)) == _DATE.sub("\0", uncompressed_name(other))


def superseded(paths: Collection[str]) -> set[str]:
    """Return the paths that have a successor among the others, which means that their writers have moved on.

    `app.log` succeeds `app.log.1`, `app.1.log` and `app-2026-01-01.log`, and a later date succeeds an earlier one.
    """
    latest: dict[str, str] = {}
    for path in sorted(paths, key=uncompressed_name):
        latest[_DATE.sub("\0", uncompressed_name(path))] = path
    found = set(paths) - set(latest.values())
    for path in latest.values():
        plain = uncompressed_name(path)
        if any(name != path and name in paths for name in (_ROTATION_MARK.sub("", plain), _undated(plain))):
            found.add(path)
    return found


def _undated(path: str) -> str:
    return re.sub("[-_.]?\0", "", _DATE.sub("\0", path))
