"""`FileSource`: what all sources that read lines from files, globs and pipes share."""

import os
import stat
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Any, TypeVar

from iceflow.engine.actor import Context
from iceflow.engine.connectors import Source
from iceflow.io.blocks import BLOCK_BYTES, Blocks, FileBlocks
from iceflow.io.inventory import Inventory, changed_input
from iceflow.io.paths import descriptor, explained, find_inputs, input_mode, input_name, open_input
from iceflow.io.spool import Spool, Stream
from iceflow.io.text import Charset, LineReader, Mark
from iceflow.model.errors import ConfigError, InputError

T = TypeVar("T")

WAIT_SECONDS = 0.05

_VERSION = 1
_FILES_PER_READ = 1024
_will_run = ContextVar("will_run", default=True)


@contextmanager
def only_looking() -> Iterator[None]:
    """For checks that no run follows: they leave named pipes, and so their writers, alone."""
    token = _will_run.set(False)
    try:
        yield
    finally:
        _will_run.reset(token)


class FileSource(Source[T]):
    """Reads either regular files, one after another, or one stream. Subclasses make records of the lines.

    A position is a version, the digest of all files (empty for a stream), a file's index and a `Mark` in it.
    """

    poll_seconds = 0.001  # `read` itself waits for a stream

    def __init__(self, path: str, charset: Charset) -> None:
        self.path = path
        self.charset = charset
        self._index = 0
        self._held_pipe: int | None = None
        self._reader: LineReader | None = None
        self._stream: Stream | None = None

    def parse(self, lines: list[str], reader: LineReader) -> list[T]:
        raise NotImplementedError

    def files(self) -> list[str | int]:
        fd = descriptor(self.path, 0)
        return [self.path if fd is None else fd]

    def check(self) -> None:
        """Also keeps a named pipe open, so that its writer and its content outlive a node forked from here."""
        first = find_inputs(self.path)[0]
        named_pipe = descriptor(first, 0) is None and stat.S_ISFIFO(input_mode(first))
        if named_pipe and self._held_pipe is None and _will_run.get():
            self._held_pipe = open_input(first)
            weakref.finalize(self, os.close, self._held_pipe)

    def open(self, context: Context, position: Any) -> None:
        version, digest, self._index, *mark = position or (_VERSION, None, 0)
        if version != _VERSION:
            raise InputError(f"the position in {input_name(self.path)} was stored by a newer IceFlow; upgrade")
        self._context = context
        self._mark = self._given = Mark(*mark)
        self._idle = False
        try:
            paths = find_inputs(self.path)
        except ConfigError as error:
            raise InputError(str(error)) from None
        with explained(f"read {input_name(self.path)}"):
            if stat.S_ISREG(input_mode(paths[0])):
                self._open_files(paths, digest)
            else:
                self._open_stream(digest)

    def read(self) -> list[T] | None:
        if self._stream is not None and self._reader is not None and self._idle:
            self._stream.wait(WAIT_SECONDS)  # not straight after records: that would hold up their commit
        records: list[T] = []
        size, last_file = 0, self._index + _FILES_PER_READ
        while size < BLOCK_BYTES // 2 and self._index < last_file:
            reader = self._reader or self._next_file()
            if reader is None:
                return records or None
            with explained(f"read {reader.name}"):
                lines = reader.read()
            size += reader.mark.offset - self._mark.offset
            self._mark = reader.mark
            if lines is None:
                self._finish(reader)
                continue
            records += self.parse(lines, reader)
            if self._stream is not None and not self._stream.wait(0):
                break
        self._idle = not records
        return records

    def position(self) -> Any:
        if self._stream is not None:
            self._stream.sync()
        self._given = self._mark
        return (_VERSION, self._digest, self._index, *self._mark)

    def acknowledge(self) -> None:
        if self._stream is not None:
            self._stream.trim(self._given.raw_offset)

    def close(self) -> None:
        if (opened := self._reader or self._stream) is not None:
            opened.close()
        self._reader = self._stream = None

    def skipped(self) -> None:
        self._context.count("skipped")

    def _open_files(self, paths: list[str], digest: bytes | None) -> None:
        inventory = Inventory(self.path, paths, self._context.directory)
        if digest is None:
            inventory.save()
        else:
            inventory.require(digest)
        self._digest, self._files = inventory.digest, inventory.entries

    def _open_stream(self, digest: bytes | None) -> None:
        name, directory = input_name(self.path), self._context.directory
        if digest:
            raise changed_input(f"{name} has turned from a file into a stream")
        self._digest, self._files = b"", []
        fd = self._stream_descriptor()
        try:
            if directory is None:
                self._stream = Stream(name, fd)
            else:
                spool = directory / "spool-v1"
                self._stream = Spool(name, fd, self._mark.raw_offset, spool, durable=self._context.durable)
        except BaseException:
            os.close(fd)
            raise
        self._reader = self._lines(name, self._stream)

    def _stream_descriptor(self) -> int:
        with suppress(OSError):
            if self._held_pipe is not None and os.path.samestat(os.fstat(self._held_pipe), os.stat(self.path)):
                return os.dup(self._held_pipe)
        return open_input(self.path)

    def _next_file(self) -> LineReader | None:
        if self._index < len(self._files):
            file = self._files[self._index]
            name = input_name(file.path)
            with explained(f"read {name}"):
                self._reader = self._lines(
                    name, FileBlocks(name, open_input(file.path), self._mark.raw_offset, file.size)
                )
        return self._reader

    def _lines(self, name: str, raw: Blocks) -> LineReader:
        return LineReader(name, raw, self._mark, self.charset, self.skipped)

    def _finish(self, reader: LineReader) -> None:
        self._reader = None
        if self._stream is None:
            reader.close()
            self._index += 1
            self._mark = Mark()
