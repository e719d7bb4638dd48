"""`FileSource`, the base of all sources that read lines from files, globs and pipes."""

import os
import stat
import weakref
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any, TypeVar

import msgspec

from iceflow.io.files.decoding.blocks import BLOCK_BYTES, FileBlocks, ReadBlock
from iceflow.io.files.decoding.text import (
    Charset,
    CommittedOptions,
    LinePosition,
    LineReader,
    LineRecords,
    RecordReader,
    joined,
)
from iceflow.io.files.paths import (
    as_glob,
    descriptor,
    find_inputs,
    input_mode,
    input_name,
    open_input,
    os_errors_explained,
)
from iceflow.io.files.reading.inventory import FileRange, Inventory, changed_input, ranges_of
from iceflow.io.host_flags import will_run
from iceflow.io.positions import decode_position, encode_position
from iceflow.model.errors import ConfigError, InputError
from iceflow.runtime.actors.actor import Context
from iceflow.runtime.actors.connectors import Source, SplitReport

if TYPE_CHECKING:  # these are imported when they are needed, since most runs read only regular files
    from iceflow.io.files.following.follower import Follower
    from iceflow.io.files.reading.spool import PipeInput

T = TypeVar("T")

WAIT_SECONDS = 0.05

_FILES_PER_READ = 1024
_BLOCKS_PER_TABLE = 4  # later steps take about as long for a table of one block as for one of several


class SourcePosition(msgspec.Struct, array_like=True):
    """The stored position of one instance of a `FileSource`."""

    options: CommittedOptions
    digest: bytes = b""  # of the `Inventory`; empty for a pipe
    range_index: int = 0  # which of the instance's `FileRange`s is being read
    line: LinePosition = LinePosition()  # in that range's file, or in the pipe
    format_state: Any = None  # see `RecordReader.format_state`
    families: Any = None  # only when files are followed: the `Follower`'s position, in place of the four fields above


class FileSource(Source[T]):
    """Reads regular files one after another, or reads one pipe, or follows files as they grow.

    A subclass makes records of the lines, by overriding `parse` or `records`. It may set `splits` if several instances
    can share a file, as they can when `parse` carries nothing over from one line to the next.
    """

    poll_seconds = 0.001  # short, because `read` itself waits for a pipe
    plain_records = True

    def __init__(self, path: str, charset: Charset, *, follow: bool = False) -> None:
        self.path = path
        self.charset = charset
        self.endless = follow
        self.many_splits = as_glob(path) is not None
        self._runs: list[tuple[str, int]] = []  # the files of the last read, each with its number of records
        self._inventory: Inventory | None = None
        self._ranges: list[FileRange] = []
        self._idle = False
        self._held_pipe: int | None = None
        self._pipe_opening = ""
        self._records: RecordReader[T] | None = None
        self._stream: PipeInput | None = None
        self._follower: Follower[T] | None = None

    def parse(self, lines: list[str], numbers: Sequence[int], reader: LineReader) -> list[T]:
        """Return the records of a batch of lines, given with their `numbers`. Call `reader.reject` for a bad one."""
        raise NotImplementedError

    def records(self, reader: LineReader, format_state: Any) -> RecordReader[T]:
        """Return the reader of one input. `format_state` is what was stored with the reader's position, or None."""
        return LineRecords(reader, self.parse)

    def files(self) -> list[str | int]:
        fd = descriptor(self.path, 0)
        return [(as_glob(self.path) or self.path) if fd is None else fd]

    def is_pipe(self) -> bool:
        try:
            mode = input_mode(self.path)
        except OSError:
            return False
        return not stat.S_ISREG(mode) and not stat.S_ISDIR(mode)

    def stored_options(self) -> Mapping[str, object]:
        return {"follow": self.endless}

    def why_no_takeover(self) -> str | None:
        """A named pipe looks like any other path here, so it is only the use of its spool that holds a takeover up."""
        return None if descriptor(self.path, 0) is None else "it reads a stream that only its node has"

    def reading_options(self) -> Mapping[str, object]:
        """Return the options that decide how bytes become records. `CommittedOptions` checks them on a resume."""
        return {"encoding": self.charset.encoding, "errors": self.charset.errors}

    def input_digest(self) -> str | None:
        """Return a digest of the contents of bounded input in regular files, and None for any other input.

        If the source is not open, this reads all the files, and raises as `check` does if they are missing.
        """
        if self._inventory is not None:
            return self._inventory.content_digest()
        if self._follows_files() or self.is_pipe():
            return None
        return Inventory(self.path, find_inputs(self.path), None).content_digest()

    def check(self) -> None:
        """Raise if the input is missing or unreadable.

        A named pipe is opened here and kept open, so its writer and its content survive the death of a node that is
        forked from this process.
        """
        if self._follows_files() and not os.path.exists(self.path):
            return
        first = find_inputs(self.path)[0]
        named_pipe = descriptor(first, 0) is None and stat.S_ISFIFO(input_mode(first))
        if named_pipe and self._held_pipe is None and will_run.get():
            self._held_pipe, self._pipe_opening = open_input(first), os.urandom(8).hex()
            weakref.finalize(self, os.close, self._held_pipe)

    def open(self, context: Context, position: Any) -> None:
        is_new = position is None
        self._context = context
        self._at = SourcePosition(CommittedOptions()) if is_new else decode_position(position, SourcePosition)
        self._at.options.change_to(self.reading_options(), input_name(self.path))
        self._committing = self._at.line
        if self._at.families is not None or (is_new and self._follows_files()):
            from iceflow.io.files.following.follower import Follower

            self.poll_seconds = WAIT_SECONDS
            self._follower = Follower(self.path, self._open_reader, context, self._at.families)
            return
        if context.instance > 1 and descriptor(self.path, 0) is not None:
            return
        try:
            paths = find_inputs(self.path)
        except ConfigError as error:
            raise InputError(str(error)) from None
        with os_errors_explained(f"read {input_name(self.path)}"):
            if stat.S_ISREG(input_mode(paths[0])):
                self._open_files(paths, is_new=is_new)
            elif context.instance == 1:
                self._open_stream()

    def read(self) -> Any:
        if self._follower is not None:
            followed = self._follower.read()
            self.position_moved = self._follower.position_moved
            return followed
        if self._stream is not None and self._records is not None and self._idle:
            self._stream.wait(WAIT_SECONDS)  # only when idle: waiting after records would delay their commit
        batches: list[list[T]] = []
        self._runs = []
        size, last_file = 0, self._at.range_index + _FILES_PER_READ
        enough = BLOCK_BYTES * (_BLOCKS_PER_TABLE if self.gives_columns else 1) - BLOCK_BYTES // 2
        while size < enough and self._at.range_index < last_file:
            current = self._records or self._open_next_range()
            if current is None:
                return joined(batches) or None
            before = current.reader.taken
            with os_errors_explained(f"read {current.reader.name}"):
                batch = self._read_range(current) if self._stream is None else current.read(wanted=True)
            size += current.reader.taken - before
            self._at.line, self._at.format_state = current.reader.position, current.format_state()
            if batch is None:
                self._finish()
                continue
            batches.append(batch)
            if batch and self.many_splits:
                self._runs.append((self._ranges[self._at.range_index].path, len(batch)))
            if self._stream is not None and not self._stream.wait(0):
                break
        self._idle = not any(batches)
        return joined(batches)

    def has_caught_up(self) -> bool | None:
        return None if self._follower is None else self._follower.has_caught_up()

    def split_report(self) -> SplitReport | None:
        if not self.many_splits:
            return None
        if self._follower is not None:
            return self._follower.split_report()
        index = self._at.range_index
        return SplitReport(self._runs, [file_range.path for file_range in self._ranges[index : index + 2]])

    def position(self) -> Any:
        if self._follower is not None:
            self._at.families = self._follower.position()
        if self._stream is not None:
            self._stream.sync()
        self._committing = self._at.line
        return encode_position(self._at)

    def acknowledge(self) -> None:
        if self._stream is not None:
            self._stream.trim(self._committing.raw_offset)

    def close(self) -> None:
        if opened := self._follower or self._stream or (self._blocks if self._records else None):
            opened.close()
        self._records = self._stream = self._follower = None

    def _follows_files(self) -> bool:
        """Return whether a `Follower` is needed. A pipe, device or descriptor is read to its end even with `follow`."""
        path = self.path
        return self.endless and descriptor(path, 0) is None and (os.path.isfile(path) or not os.path.exists(path))

    def _open_files(self, paths: list[str], *, is_new: bool) -> None:
        inventory = self._inventory = Inventory(self.path, paths, self._context.scratch_directory)
        if is_new:
            inventory.save()
            self._at.digest = inventory.digest
        else:
            inventory.resume(self._at.digest, self._context)
        self._shared = self.splits and self._context.instances > 1 and descriptor(self.path, 0) is None
        instance, instances = (self._context.instance, self._context.instances) if self._shared else (1, 1)
        self._ranges = ranges_of(inventory.entries, instance, instances, self.charset.encoding)

    def _open_stream(self) -> None:
        from iceflow.io.files.reading.spool import PipeInput, Spool

        name, context = input_name(self.path), self._context
        if self._at.digest:
            raise changed_input(f"{name} has turned from a file into a stream")
        if context.loss_accepted:
            context.report_problem("dropped", f"a takeover has lost the spool of {name}, so it is read as a new stream")
            self._at.line = self._committing = LinePosition()
            self._at.format_state = None
        fd, offset = self._stream_descriptor(), self._at.line.raw_offset
        try:
            if context.directory is None:
                self._stream = PipeInput(name, fd)
            else:
                self._stream = Spool(name, fd, offset, context, follow=self.endless, opening=self._pipe_opening)
        except BaseException:
            os.close(fd)
            raise
        self._records = self._open_reader(name, self._stream.read, self._at.line, self._at.format_state)

    def _stream_descriptor(self) -> int:
        with suppress(OSError):
            if self._held_pipe is not None and os.path.samestat(os.fstat(self._held_pipe), os.stat(self.path)):
                return os.dup(self._held_pipe)
        return open_input(self.path)

    def _open_next_range(self) -> RecordReader[T] | None:
        if self._inventory is not None and self._at.range_index < len(self._ranges):
            file_range = self._ranges[self._at.range_index]
            name = input_name(file_range.path)
            with os_errors_explained(f"read {name}"):
                fd = self._inventory.open(file_range.path)
                self._blocks = FileBlocks(name, fd, self._at.line.raw_offset, file_range.size)
            self._records = self._open_reader(name, self._blocks.read, self._at.line, self._at.format_state)
        return self._records

    def _read_range(self, current: RecordReader[T]) -> list[T] | None:
        """Read the next batch of the current range.

        The bytes before the range are scanned too, because only that tells where records begin and which line numbers
        they have.
        """
        file_range, blocks = self._ranges[self._at.range_index], self._blocks
        if self._shared and blocks.has_grown():
            raise InputError(
                f"{file_range.path} grew while {self._context.instances} instances shared it, so they may disagree "
                f"about their parts; give the source one instance, or follow=True"
            )
        if file_range.stop is not None and blocks.offset >= file_range.stop:
            return None
        wanted = blocks.offset >= file_range.start
        blocks.limit = file_range.stop if wanted else file_range.start
        return current.read(wanted=wanted)

    def _open_reader(self, name: str, read: ReadBlock, position: LinePosition, format_state: Any) -> RecordReader[T]:
        reader = LineReader(name, read, position, self.charset, self._context, self._at.options)
        return self.records(reader, format_state)

    def _finish(self) -> None:
        self._records = None
        if self._stream is None:
            self._blocks.close()
            self._at.range_index += 1
            self._at.line, self._at.format_state = LinePosition(), None
