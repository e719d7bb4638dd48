"""The files and streams that the script has open when it starts a worker.

Each worker writes to a plain file directly, in whole lines. Any other stream keeps state in the script's memory, as a
gzip file's compressor or a notebook's output does. A worker therefore *relays* its writes to such a stream: it sends
them to the script, which writes them.
"""

import _io
import contextlib
import io
import os
import stat
import sys
from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

from iceflow.runtime.actors.failure import StandardOutputClosed

Relay: TypeAlias = Callable[[int, str | bytes], None]  # takes the index of a stream, and what to write to it

_BUFFERED = (io.BufferedWriter, io.BufferedRandom)
_PLAIN = (io.TextIOWrapper, *_BUFFERED)
_IN_MEMORY = (io.StringIO, io.BytesIO)  # a worker has its own copy of these, as of any other data


def is_file_type(kind: type) -> bool:
    return issubclass(kind, _io._IOBase)  # far quicker than asking the abstract `io.IOBase`


def is_open_for_writing(file: Any) -> bool:
    try:
        # Streams that stand in for standard output often leave `writable` as they inherit it.
        return not file.closed and (file.writable() or type(file).writable is io.IOBase.writable)
    except Exception:  # it is detached, or its constructor has not finished
        return False


def flush_standard_streams() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            stream.flush()


class ScriptFiles:
    """The script's open files. Both the script and its forks use this object, each with its own methods."""

    def __init__(self, files: Iterable[Any]) -> None:
        originals = [stream for stream in (sys.__stdout__, sys.__stderr__) if stream is not None]
        files = [*files, *originals, *(getattr(stream, "buffer", None) for stream in originals)]
        writers = list({id(file): file for file in files if is_open_for_writing(file)}.values())
        self._plain = [file for file in writers if type(file) in _PLAIN]
        self._read_offsets = dict(_read_offsets(files))
        self._streams: list[Any] = list(filter(_keeps_state, writers))
        self._stand_ins: list[Any] = []
        # The indexes of `sys.stdout` and `sys.stderr`, by those names, if they are not plain files.
        self.replaced_standard_streams = {
            name: self.index_of(stream)
            for name in ("stdout", "stderr")
            if (stream := getattr(sys, name)) is not None and not _is_plain_text_file(stream)
        }

    # In the script.

    def index_of(self, stream: Any) -> int:
        """Return the number by which a worker names `stream` when it relays a write."""
        if not any(known is stream for known in self._streams):
            self._streams.append(stream)
        return next(index for index, known in enumerate(self._streams) if known is stream)

    def write(self, index: int, data: str | bytes) -> None:
        self._streams[index].write(data)

    def flush(self) -> None:
        """Flush before a worker starts, so that what the script has written comes before what the worker writes."""
        flush_standard_streams()
        for file in self._plain:
            with contextlib.suppress(OSError, ValueError):
                is_relayed = type(file) is io.TextIOWrapper and not _is_plain_text_file(file)
                if is_relayed or stat.S_ISREG(os.fstat(file.fileno()).st_mode):  # a pipe might block
                    file.flush()

    def flush_relayed(self) -> None:
        for stream in self._streams:
            if isinstance(stream, io.TextIOWrapper) or stream in (sys.stdout, sys.stderr):
                with contextlib.suppress(Exception):
                    stream.flush()

    # In a forked worker.

    def take_over(self, relay: Relay) -> None:
        """Forget what the script had buffered, since the script writes that itself, and start relaying."""
        for file in self._plain:
            if type(file) in _BUFFERED:
                with contextlib.suppress(OSError, ValueError):
                    file.__init__(file.raw)  # a new buffer, and a new lock in case another thread held the old one
        for index, stream in enumerate(self._streams):
            if _keeps_state(stream):
                stand_in = (RelayedText if isinstance(stream, io.TextIOBase) else RelayedBytes)(relay, index)
                self._stand_ins.append(stand_in)
                vars(stream).update(write=stand_in.write, flush=stand_in.flush, close=stand_in.flush)
        for file in self._plain:
            if type(file) is io.TextIOWrapper:
                with contextlib.suppress(OSError, ValueError, TypeError):
                    _drop_pending_text(file)
                    file.reconfigure(line_buffering=True)
        for descriptor, offset in self._read_offsets.items():
            with contextlib.suppress(OSError):
                _read_separately(descriptor, offset)
        relay_standard_streams(self.replaced_standard_streams, relay)

    def inherited_writers(self) -> list[Any]:
        return [*self._plain, *self._stand_ins]


def mark_closed_standard_output() -> None:
    """Make a broken pipe on standard output raise `StandardOutputClosed`, unlike a step's own broken pipes."""
    buffer = getattr(sys.__stdout__, "buffer", None)
    raw = getattr(buffer, "raw", buffer)
    if type(raw) is not io.FileIO or raw.closed or raw.seekable():
        return

    def write(data: Any) -> int:
        try:
            return io.FileIO.write(raw, data)
        except BrokenPipeError as error:
            raise StandardOutputClosed(*error.args) from None

    vars(raw)["write"] = write


def relay_standard_streams(indexes: dict[str, int], relay: Relay) -> None:
    for name, index in indexes.items():
        setattr(sys, name, RelayedText(relay, index, getattr(sys, f"__{name}__")))


class RelayedBytes(io.BufferedIOBase):
    """A worker's stand-in for one of the script's binary streams."""

    def __init__(self, relay: Relay, index: int) -> None:
        self._relay = relay
        self._index = index

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        self._relay(self._index, content := bytes(data))
        return len(content)


class RelayedText(io.TextIOBase):
    """A worker's stand-in for one of the script's text streams. `original` is the standard stream that it replaces.

    It relays whole lines, so that those of different workers do not mix.
    """

    encoding = "utf-8"

    def __init__(self, relay: Relay, index: int, original: Any = None) -> None:
        self._relay = relay
        self._index = index
        self._original = original
        self._unfinished: list[str] = []

    @property
    def buffer(self) -> Any:
        return self._original.buffer

    def fileno(self) -> int:
        return super().fileno() if self._original is None else int(self._original.fileno())

    def writable(self) -> bool:
        return True

    def write(self, text: str) -> int:
        if not isinstance(text, str):
            raise TypeError(f"write() argument must be str, not {type(text).__name__}")
        self._unfinished.append(text)
        if "\n" in text or "\r" in text:
            self.flush()
        return len(text)

    def flush(self) -> None:
        parts, self._unfinished = self._unfinished, []
        if parts:
            self._relay(self._index, "".join(parts))


def _keeps_state(stream: Any) -> bool:
    is_layer = is_file_type(type(stream)) and type(stream) not in (*_PLAIN, *_IN_MEMORY)
    return is_layer and not isinstance(stream, io.RawIOBase) and hasattr(stream, "write")


def _is_plain_text_file(stream: Any) -> bool:
    with contextlib.suppress(ValueError):
        return type(stream) is io.TextIOWrapper and type(stream.buffer) in (*_BUFFERED, io.FileIO)
    return False


def _drop_pending_text(file: Any) -> None:
    """Discard a text file's buffered output. No call does that, so flush into a layer that writes nothing."""
    below = vars(file.buffer)
    before = dict(below)
    below.update(write=len, flush=lambda: None)
    try:
        file.flush()
    finally:
        del below["write"], below["flush"]
        below.update(before)


def _read_offsets(files: Iterable[Any]) -> Iterable[tuple[int, int]]:
    for file in files:
        if type(file) is io.FileIO and not file.closed and not file.writable() and file.fileno() > 2:
            with contextlib.suppress(OSError):
                if stat.S_ISREG(os.fstat(file.fileno()).st_mode):
                    yield file.fileno(), file.tell()


def _read_separately(descriptor: int, offset: int) -> None:
    """Reopen a file under the same descriptor, so that this process has an offset of its own.

    Forks share a file's offset. So one worker's reading would make the others, and its own next start, skip data.
    """
    own = os.open(f"/proc/self/fd/{descriptor}", os.O_RDONLY)
    try:
        os.lseek(own, offset, os.SEEK_SET)
        os.dup2(own, descriptor, inheritable=os.get_inheritable(descriptor))
    finally:
        os.close(own)
