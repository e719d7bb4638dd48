"""Refuses a flow that would write over its own input, write one file from two places, or read one pipe from two."""

import glob
import os
import stat
from collections.abc import Hashable, Mapping
from fnmatch import fnmatchcase

from iceflow.model.errors import GraphError
from iceflow.operators.connectors.sink import SinkActor
from iceflow.operators.connectors.source import SourceActor
from iceflow.runtime.actors.actor import Actor
from iceflow.runtime.actors.connectors import files_of

_REPORT = "--report"
_STANDARD = {0: "standard input", 1: "standard output", 2: "standard error"}


def refuse_overwriting(actors: Mapping[str, Actor], report: str | None = None) -> None:
    """Compare the files that sources and sinks name in their `files()`, as they are on this host.

    A file is a path, for a source also a glob, or the number of an open descriptor. Sinks lose nothing by sharing a
    pipe or a device, or a file that they reach only through descriptors, because those are never cut back.
    `report` is a further path that the run writes.
    """
    sinks = [(name, file) for name, a in actors.items() if isinstance(a, SinkActor) for file in files_of(a.sink)]
    if report is not None:
        sinks.append((_REPORT, report))
    sources = [(name, file) for name, a in actors.items() if isinstance(a, SourceActor) for file in files_of(a.source)]
    _refuse_shared_pipes(sources)
    written: dict[Hashable, tuple[str, str | int]] = {}
    for sink, file in sinks:
        if (identity := _identity(file)) is None:
            continue
        other, theirs = written.setdefault(identity, (sink, file))
        if other != sink and (isinstance(file, str) or isinstance(theirs, str)):
            raise GraphError(
                f"{_who(other)} and {_who(sink)} would both write {_both(theirs, file)}; give each its own file",
                sink,
            )
    for source, pattern in sources if written else ():
        for file in _expand(pattern, [file for _, file in written.values() if isinstance(file, str)]):
            if (identity := _identity(file)) in written:
                sink, theirs = written[identity]
                through = "" if file == pattern else f" as part of {pattern}"
                raise GraphError(
                    f"{_who(sink)} would write over {_both(theirs, file)}, which source {source!r} reads{through}; "
                    f"write to another file",
                    sink,
                )


def reads_standard_input(actors: Mapping[str, Actor]) -> bool:
    return any(isinstance(actor, SourceActor) and 0 in files_of(actor.source) for actor in actors.values())


def _refuse_shared_pipes(sources: list[tuple[str, str | int]]) -> None:
    readers: dict[Hashable, tuple[str, str | int]] = {}
    for source, file in sources:
        try:
            status = os.stat(file)
        except OSError:
            continue
        if stat.S_ISFIFO(status.st_mode) or stat.S_ISSOCK(status.st_mode):
            other, theirs = readers.setdefault((status.st_dev, status.st_ino), (source, file))
            if other != source:
                raise GraphError(
                    f"sources {other!r} and {source!r} would both read {_both(theirs, file)}, a pipe, and each get "
                    f"only part of it; read it with one source, which can feed several steps",
                    source,
                )


def _identity(file: str | int) -> Hashable | None:
    """Equal for all the names of a regular file, or of one that is yet to be made; None for anything else."""
    try:
        status = os.stat(file)
    except OSError:
        return os.path.realpath(file) if isinstance(file, str) else None
    return (status.st_dev, status.st_ino) if stat.S_ISREG(status.st_mode) else None


def _expand(pattern: str | int, outputs: list[str]) -> list[str | int]:
    """The files that `pattern` stands for, now or once the `outputs` have been made."""
    if isinstance(pattern, int) or os.path.lexists(pattern) or glob.escape(pattern) == pattern:
        return [pattern]
    directories, name = os.path.split(pattern)
    if name == "**":
        directories, name = pattern, "*"
    found: list[str | int] = [pattern, *glob.iglob(pattern, recursive=True)]  # a file of that very name would win
    places = glob.glob(os.path.join(".", directories, ""), recursive=True)
    for output in outputs:
        for base in {os.path.basename(output), os.path.basename(os.path.realpath(output))}:
            if fnmatchcase(base, name) and (name.startswith(".") or not base.startswith(".")):
                found += (os.path.join(place, base).removeprefix("./") for place in places)
    return found


def _who(sink: str) -> str:
    return sink if sink == _REPORT else f"sink {sink!r}"


def _both(first: str | int, second: str | int) -> str:
    one, other = (_STANDARD.get(f, f"descriptor {f}") if isinstance(f, int) else f for f in (first, second))
    return one if one == other else f"{one} (the same file as {other})"
