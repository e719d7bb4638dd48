"""`FileSource`: what all sources that read lines from files, globs and pipes share."""

import os
import stat
import weakref
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, TypeVar

from iceflow.io.files.decoding.blocks import BLOCK_BYTES, Blocks, FileBlocks
from iceflow.io.files.decoding.reading_options import OptionsInUse
from iceflow.io.files.decoding.text import Charset, LineReader, LineRecords, Mark, Records
from iceflow.io.files.following.follower import Follower
from iceflow.io.files.paths import as_glob, descriptor, explained, find_inputs, input_mode, input_name, open_input
from iceflow.io.files.reading.inventory import Inventory, changed_input
from iceflow.io.files.reading.shares import Share, shares_of
from iceflow.io.files.reading.spool import Spool, Stream
from iceflow.io.node_signals import will_run
from iceflow.model.errors import ConfigError, InputError
from iceflow.runtime.actors.actor import Context
from iceflow.runtime.actors.connectors import Source, SplitReport

T = TypeVar("T")

WAIT_SECONDS = 0.05

_VERSION = 2
_FILES_PER_READ = 1024


class FileSource(Source[T]):
    """Reads regular files one after another, or one stream, or follows files. Subclasses make records of the lines.

    One whose `parse` carries nothing over from line to line may set `splits`.

    A position is a version, the options in use, the digest of all files (empty for a stream), the index of one of
    this instance's shares, the notes of its `Records` and a `Mark` in it. When following, the follower's position
    comes after the options. Version 1 had no options.
    """

    poll_seconds = 0.001  # `read` itself waits for a stream
    plain_records = True

    def __init__(self, path: str, charset: Charset, *, follow: bool = False) -> None:
        self.path = path
        self.charset = charset
        self.endless = follow
        self.many_splits = as_glob(path) is not None
        self._runs: list[tuple[str, int]] = []
        self._inventory: Inventory | None = None
        self._index = 0
        self._notes: Any = None
        self._held_pipe: int | None = None
        self._pipe_opening = ""
        self._records: Records[T] | None = None
        self._stream: Stream | None = None
        self._follower: Follower[T] | None = None

    def parse(self, lines: list[str], reader: LineReader) -> list[T]:
        """The records of some lines. `reader.reject` refuses one of them."""
        raise NotImplementedError

    def records(self, reader: LineReader, notes: Any) -> Records[T]:
        """For a format that needs more than `parse`. `notes` are those that went with the reader's mark, or None."""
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

    def reading_options(self) -> Mapping[str, object]:
        """The options that decide what is made of the bytes. Some may be corrected on a resume: see `OptionsInUse`."""
        return {"encoding": self.charset.encoding, "errors": self.charset.errors}

    def input_digest(self) -> str | None:
        """A digest of the contents of bounded input in regular files, and None for any other input.

        Before `open` it reads all the files, and raises as `check` does if they are missing.
        """
        if self._inventory is not None:
            return self._inventory.content_digest()
        if self._follows_files() or self.is_pipe():
            return None
        return Inventory(self.path, find_inputs(self.path), None).content_digest()

    def check(self) -> None:
        """Also keeps a named pipe open, so that its writer and its content outlive a node forked from here."""
        if self._follows_files() and not os.path.exists(self.path):
            return
        first = find_inputs(self.path)[0]
        named_pipe = descriptor(first, 0) is None and stat.S_ISFIFO(input_mode(first))
        if named_pipe and self._held_pipe is None and will_run.get():
            self._held_pipe, self._pipe_opening = open_input(first), os.urandom(8).hex()
            weakref.finalize(self, os.close, self._held_pipe)

    def open(self, context: Context, position: Any) -> None:
        version, *place = position or (1,)
        if version not in (1, _VERSION):
            raise InputError(f"the position in {input_name(self.path)} was stored by a newer IceFlow; upgrade")
        self._context = context
        self._in_use = OptionsInUse(
            input_name(self.path), self.reading_options(), place.pop(0) if version > 1 else None
        )
        if len(place) == 1 or (not place and self._follows_files()):
            self.poll_seconds = WAIT_SECONDS
            self._follower = Follower(self.path, self._start, context, *place)
            return
        digest, self._index, self._notes, *mark = place or (None, 0, None)
        self._mark = self._given = Mark(*mark)
        self._idle = False
        self._digest, self._shares = b"", list[Share]()
        if context.instance > 1 and descriptor(self.path, 0) is not None:
            return
        try:
            paths = find_inputs(self.path)
        except ConfigError as error:
            raise InputError(str(error)) from None
        with explained(f"read {input_name(self.path)}"):
            if stat.S_ISREG(input_mode(paths[0])):
                self._open_files(paths, digest)
            elif context.instance == 1:
                self._open_stream(digest)

    def read(self) -> list[T] | None:
        if self._follower is not None:
            followed = self._follower.read()
            self.position_moved = self._follower.position_moved
            return followed
        if self._stream is not None and self._records is not None and self._idle:
            self._stream.wait(WAIT_SECONDS)  # not straight after records: that would hold up their commit
        records: list[T] = []
        self._runs = []
        size, last_file = 0, self._index + _FILES_PER_READ
        while size < BLOCK_BYTES // 2 and self._index < last_file:
            current = self._records or self._next_share()
            if current is None:
                return records or None
            before = current.reader.taken
            with explained(f"read {current.reader.name}"):
                batch = self._read_share(current) if self._stream is None else current.read(wanted=True)
            size += current.reader.taken - before
            self._mark, self._notes = current.reader.mark, current.notes()
            if batch is None:
                self._finish(current.reader)
                continue
            records += batch
            if batch and self.many_splits:
                self._runs.append((self._shares[self._index].path, len(batch)))
            if self._stream is not None and not self._stream.wait(0):
                break
        self._idle = not records
        return records

    def split_report(self) -> SplitReport | None:
        if not self.many_splits:
            return None
        if self._follower is not None:
            return self._follower.split_report()
        return SplitReport(self._runs, [share.path for share in self._shares[self._index : self._index + 2]])

    def position(self) -> Any:
        if self._follower is not None:
            return (_VERSION, self._in_use.saved(), self._follower.position())
        if self._stream is not None:
            self._stream.sync()
        self._given = self._mark
        return (_VERSION, self._in_use.saved(), self._digest, self._index, self._notes, *self._mark)

    def acknowledge(self) -> None:
        if self._stream is not None:
            self._stream.trim(self._given.raw_offset)

    def close(self) -> None:
        reader = self._records.reader if self._records else None
        if (opened := self._follower or self._stream or reader) is not None:
            opened.close()
        self._records = self._stream = self._follower = None

    def _follows_files(self) -> bool:
        """A pipe, a device or a descriptor is read to its end, whether or not it is to be followed."""
        path = self.path
        return self.endless and descriptor(path, 0) is None and (os.path.isfile(path) or not os.path.exists(path))

    def _open_files(self, paths: list[str], digest: bytes | None) -> None:
        inventory = Inventory(self.path, paths, self._context.directory)
        if digest is None:
            inventory.save()
        else:
            inventory.require(digest)
        self._inventory, self._digest = inventory, inventory.digest
        self._shared = self.splits and self._context.instances > 1 and descriptor(self.path, 0) is None
        instance, instances = (self._context.instance, self._context.instances) if self._shared else (1, 1)
        self._shares = shares_of(inventory.entries, instance, instances, self.charset.encoding)

    def _open_stream(self, digest: bytes | None) -> None:
        name, directory = input_name(self.path), self._context.directory
        if digest:
            raise changed_input(f"{name} has turned from a file into a stream")
        fd = self._stream_descriptor()
        try:
            if directory is None:
                self._stream = Stream(name, fd)
            else:
                self._stream = Spool(
                    name,
                    fd,
                    self._mark.raw_offset,
                    directory / "spool-v1",
                    durable=self._context.durable,
                    live=self.endless or os.isatty(fd),
                    opening=self._pipe_opening,
                )
        except BaseException:
            os.close(fd)
            raise
        self._records = self._start(name, self._stream, self._mark, self._notes)

    def _stream_descriptor(self) -> int:
        with suppress(OSError):
            if self._held_pipe is not None and os.path.samestat(os.fstat(self._held_pipe), os.stat(self.path)):
                return os.dup(self._held_pipe)
        return open_input(self.path)

    def _next_share(self) -> Records[T] | None:
        if self._inventory is not None and self._index < len(self._shares):
            share = self._shares[self._index]
            name = input_name(share.path)
            with explained(f"read {name}"):
                self._blocks = FileBlocks(name, self._inventory.open(share.path), self._mark.raw_offset, share.size)
            self._records = self._start(name, self._blocks, self._mark, self._notes)
        return self._records

    def _read_share(self, current: Records[T]) -> list[T] | None:
        """What comes before the share is gone through too: only that tells where records, and which lines, begin."""
        share, blocks = self._shares[self._index], self._blocks
        if self._shared and blocks.has_grown():
            raise InputError(
                f"{share.path} grew while {self._context.instances} instances shared it, so they may disagree about "
                f"their parts; give the source one instance, or follow=True"
            )
        if share.stop is not None and blocks.offset >= share.stop:
            return None
        wanted = blocks.offset >= share.start
        blocks.limit = share.stop if wanted else share.start
        return current.read(wanted=wanted)

    def _start(self, name: str, raw: Blocks, mark: Mark, notes: Any) -> Records[T]:
        return self.records(LineReader(name, raw, mark, self.charset, self._context, self._in_use), notes)

    def _finish(self, reader: LineReader) -> None:
        self._records = None
        if self._stream is None:
            reader.close()
            self._index += 1
            self._mark, self._notes = Mark(), None
