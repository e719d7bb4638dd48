"""Converting the positions that the bundled sources and sinks stored in format 1.

A connector that wraps a file source or sink stores the inner position somewhere within its own, as `Csv` does with its
columns. So the inner position is found by its shape, which begins with the version number 1.
"""

import os
import zlib
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import Any, TypeVar

import mmh3

from iceflow.codec.records import unpack
from iceflow.io.files.csv.connector import CsvSource
from iceflow.io.files.csv.layout import CsvLayout
from iceflow.io.files.csv.reading import CsvState
from iceflow.io.files.decoding.blocks import BLOCK_BYTES
from iceflow.io.files.decoding.text import CommittedOptions, LinePosition
from iceflow.io.files.following.log_names import stem_of
from iceflow.io.files.following.rotation import SavedFamily
from iceflow.io.files.following.scan import without_links
from iceflow.io.files.following.tail import SavedTail
from iceflow.io.files.paths import descriptor, os_errors_explained
from iceflow.io.files.reading.source import FileSource, SourcePosition
from iceflow.io.files.writing.file_locks import LockedFile
from iceflow.io.files.writing.output_file import SAMPLE_BYTES, OutputPosition, cannot_resume
from iceflow.io.files.writing.sink import FileSink
from iceflow.io.positions import encode_position
from iceflow.operators.connectors.sink import SinkActor
from iceflow.operators.connectors.source import SourceActor
from iceflow.runtime.actors.program import Program
from iceflow.state.actor_state import State
from iceflow.store import Store
from iceflow.store.batch import WriteBatch

C = TypeVar("C")

_FIRST_SCAN = "following-v1"  # the file in which a followed source kept its position until its first record


def convert_position(store: Store, program: Program, name: str, directory: Path | None, writes: WriteBatch) -> None:
    """Add the converted position to `writes`, if the actor of this name is a source or a sink."""
    actor = program.actors[name]
    if not isinstance(actor, SourceActor | SinkActor):
        return
    state = State(store, trusted=True)
    saved = state.as_dict("source" if isinstance(actor, SourceActor) else "sink")
    position = saved.get("position")
    if isinstance(actor, SinkActor):
        if sink := _within(actor.sink, FileSink):
            may_rotate = _may_never_end(program, name)
            position = _replace(position, _is_sink_position, lambda old: _sink_position(sink, may_rotate, *old[1:]))
    elif source := _within(actor.source, FileSource):
        if position is None and source is actor.source and directory and (directory / _FIRST_SCAN).exists():
            position = (1, unpack((directory / _FIRST_SCAN).read_bytes()))
        position = _replace(position, _is_source_position, lambda old: _source_position(source, old))
    if position is not None:
        saved["position"] = position
        state.save(writes)


def _within(connector: object, kind: type[C]) -> C | None:
    """Return the connector itself, or else the first of its attributes, that is of this kind."""
    parts = (connector, *getattr(connector, "__dict__", {}).values())
    return next((part for part in parts if isinstance(part, kind)), None)


def _replace(position: Any, is_old: Callable[[list[type]], bool], convert: Callable[[Any], Any]) -> Any:
    """Convert each part of a position that is a tuple of the version 1 and of fields whose types pass `is_old`."""
    types = list(map(type, position)) if type(position) is tuple else []
    if types[:1] == [int] and position[0] == 1 and is_old(types[1:]):
        return encode_position(convert(position))
    if type(position) is dict:
        return {key: _replace(part, is_old, convert) for key, part in position.items()}
    if type(position) in (tuple, list):
        return type(position)(_replace(part, is_old, convert) for part in position)
    return position


def _is_source_position(types: list[type]) -> bool:
    return types == [list] or (types[:2] == [bytes, int] and types[3:] == [int, int, bool, bool, str, int])


def _is_sink_position(types: list[type]) -> bool:
    return types == [int, bytes, bool]


def _source_position(source: FileSource[Any], old: tuple[Any, ...]) -> SourcePosition:
    options = CommittedOptions()  # format 1 did not store them, so those of this run are accepted
    if len(old) == 2:
        return SourcePosition(options, families=_families(source, old[1]))
    _, digest, range_index, format_state, *line = old
    return SourcePosition(options, digest, range_index, LinePosition(*line), _format_state(source, format_state))


def _format_state(source: FileSource[Any], old: Any) -> Any:
    """Format 1 stored only a CSV file's layout, whose last field said whether its lines end in CR."""
    if old is None or not isinstance(source, CsvSource):
        return old
    return CsvState(CsvLayout(*old)._replace(header_is_quoted=False))


def _families(source: FileSource[Any], old: list[Any]) -> list[SavedFamily]:
    """Format 1 knew a linked file by the name of its link. Under their real names, two families may become one."""
    families: dict[str, SavedFamily] = {}
    for old_stem, (old_tails, ignored) in old:
        stem, tails = os.fsdecode(old_stem), []
        for path, name, *fields in old_tails:
            tail = SavedTail(os.fsdecode(path), os.fsdecode(name), *fields)
            tail.position, tail.format_state = LinePosition(*tail.position), _format_state(source, tail.format_state)
            offset = tail.begin + tail.position.offset - len(tail.carry)
            tail.is_caught_up = tail.position.transcoded or offset >= (tail.stop or tail.seen)
            if (real := without_links(tail.path)) != tail.path:
                if os.path.basename(tail.path) == tail.original_name:
                    tail.original_name = os.path.basename(real)
                tail.path, stem = real, stem_of(real)
            tails.append(tail)
        families.setdefault(stem, SavedFamily(stem, [], ignored)).tails.extend(tails)
    return list(families.values())


def _may_never_end(program: Program, name: str) -> bool:
    """Return whether an endless source or a pipe is upstream of the actor."""
    upstream = {name}
    while more := {edge.source for edge in program.graph.edges if edge.target in upstream} - upstream:
        upstream |= more
    sources = [actor.source for actor in map(program.actors.get, upstream) if isinstance(actor, SourceActor)]
    return any(source.endless or source.is_pipe() for source in sources)


def _sink_position(sink: FileSink[Any], may_rotate: bool, size: int, digest: bytes, begun: bool) -> OutputPosition:
    """Format 1 stored the size and a digest of the whole file. Today's position has to be computed from the file.

    If the file is not what was written, this raises. The store then stays in format 1, and the user can put it back.
    """
    path, exists = sink.path, os.path.exists(sink.path)
    if descriptor(path, 1) is not None or (exists and not os.path.isfile(path)) or not (exists or begun):
        return OutputPosition(begun=begun)
    how, found = "is gone", 0
    if exists:
        with os_errors_explained(f"write {path}"), closing(LockedFile(path, os.O_RDWR)) as file:
            if not begun:
                os.ftruncate(file.fd, 0)  # format 1 emptied the file at the start, so all of it is uncommitted
                return OutputPosition()
            if position := _position_in(file.fd, size, digest):
                return position
            found = os.fstat(file.fd).st_size
        how = "was altered after this run wrote it"
        if found < size:
            how = f"has only {found} of the {size} bytes that this run wrote"
    if may_rotate and (not found or sink.existing == "append"):
        return OutputPosition(begun=True)
    raise cannot_resume(path, how)


def _position_in(fd: int, size: int, digest: bytes) -> OutputPosition | None:
    """Return the position after the file's first `size` bytes, or None unless they have this digest."""
    ours, checksum = mmh3.mmh3_x64_128(), 0
    for offset in range(0, size, BLOCK_BYTES):
        ours.update(block := os.pread(fd, min(BLOCK_BYTES, size - offset), offset))
        checksum = zlib.crc32(block, checksum)
    if ours.digest() != digest:
        return None
    status, start = os.fstat(fd), max(0, size - SAMPLE_BYTES)
    sample = zlib.crc32(os.pread(fd, size - start, start))
    return OutputPosition(0, True, size, status.st_ino, status.st_mtime_ns, sample, checksum=checksum)
