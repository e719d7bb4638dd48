"""`FileSink`: what all sinks that write lines to a file or a stream share."""

import fcntl
import os
import reprlib
from collections.abc import Mapping
from contextlib import ExitStack
from typing import IO, Any, TypeVar

from iceflow.io.files.decoding.text import OR_SKIP, Charset
from iceflow.io.files.paths import descriptor, explained
from iceflow.io.files.writing.existing_text import ending_of, text_of
from iceflow.io.files.writing.file_locks import LockedFile
from iceflow.io.files.writing.journal import Journal
from iceflow.io.files.writing.output_file import Existing, OutputFile, Place, refuse_to_replace
from iceflow.io.files.writing.output_stream import OutputStream
from iceflow.io.files.writing.packing import packer_for
from iceflow.io.node_signals import will_run
from iceflow.model.errors import ConfigError, InputError
from iceflow.model.tags import Tag
from iceflow.runtime.actors.actor import Context
from iceflow.runtime.actors.connectors import Sink, SinkInput, current_sink_input

T = TypeVar("T")

_VERSION = 2
_WRITE_BYTES = 2**20  # text is held back until the next flush, or until there is this much


class FileSink(Sink[T]):
    """Encodes and packs the text that subclasses make of the records, and gives it to an output.

    The output is an `OutputFile` for a regular file that is named by its path, and an `OutputStream` for anything
    else. Each file gets its own byte-order mark and header, so also the one that is begun after a rotation.
    A position is a version and the output's `Place`.
    """

    splits = False

    def __init__(self, path: str, charset: Charset, existing: Existing = None) -> None:
        self.path = path
        self.charset = charset
        self.existing = existing
        self._name = "standard output" if path == "-" else path
        self._packer = packer_for(path)
        self._is_open = False
        self._waiting: list[bytes] = []
        self._waiting_bytes = 0

    def header(self) -> str:
        """The lines that a file begins with."""
        return ""

    def continue_text(self, text: IO[str]) -> None:
        """Prepare to add to a file that begins with `text`. Raises `ConfigError` if the records would not fit it."""

    def format(self, records: list[T]) -> str:
        """Whole lines, each with its end. Raises `unwritable(...)` if one of the records cannot be written.

        The records are then given again one by one, so the error need be right only for a list of one.
        """
        raise NotImplementedError

    def encode(self, records: list[T]) -> bytes:
        return self.encode_text(self.format(records))

    def encode_text(self, text: str) -> bytes:
        try:
            return text.encode(self.charset.encoding, self.charset.errors)
        except UnicodeEncodeError as error:
            raise InputError(
                f"cannot write {text[error.start]!a} to {self._name} in {self.charset.encoding.upper()}; "
                f'pass another encoding=, or errors="backslashreplace", {OR_SKIP}'
            ) from None

    def unwritable(
        self, record: Any, cause: object, remedy: str = "convert it in a step before the sink"
    ) -> InputError:
        try:
            shown = reprlib.repr(record)
        except ValueError:  # it has an integer with too many digits
            shown = "a record"
        return InputError(f"cannot write {shown} to {self._name}: {cause}; {remedy}, {OR_SKIP}")

    def stored_options(self) -> Mapping[str, object]:
        encoding = self.charset.encoding + (" with a byte-order mark" if self.charset.marked else "")
        return {"encoding": encoding, "packing": self._packer and self._packer.module}

    def files(self) -> list[str | int]:
        fd = descriptor(self.path, 1)
        return [self.path if fd is None else fd]

    def check(self) -> None:
        if (fd := descriptor(self.path, 1)) is not None:
            try:
                writable = fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_ACCMODE != os.O_RDONLY
            except OSError:
                writable = False
            if not writable:
                raise ConfigError(f"{self._name} is not open for writing")
        elif os.path.isdir(self.path) or self.path.endswith(os.sep):
            raise ConfigError(f"{self.path} names a directory; name a file to write")
        elif os.path.exists(self.path):
            if not os.access(self.path, os.W_OK):
                raise ConfigError(f"cannot write {self.path}: it is read-only")
            if os.path.isfile(self.path) and will_run.get():
                self._check_for_new_run()
        elif not os.path.isdir(directory := os.path.dirname(self.path) or "."):
            raise ConfigError(f"cannot write {self.path}: there is no directory {directory}")
        elif not os.access(directory, os.W_OK | os.X_OK):
            raise ConfigError(f"cannot write {self.path}: the directory {directory} is not writable")

    def open(self, context: Context, position: Any) -> None:
        version, *place = position or (_VERSION,)
        if version > _VERSION:
            raise InputError(f"the position in {self._name} was stored by a newer IceFlow; upgrade")
        sink_input = current_sink_input()
        self._context = context
        self._input = sink_input or SinkInput()
        self._ends_at_close = sink_input is None  # other code drives it, and has no other way to end it
        self._journal = Journal(context, sink_input, self.path)
        with explained(f"write {self._name}"), ExitStack() as on_failure:
            output = self._output = self._open_output()
            on_failure.callback(output.close)
            if version == 1:
                place = [*(output.convert(*place) if isinstance(output, OutputFile) else Place(begun=place[2]))]
            committed = Place(*place)
            # A sink that wraps this one may not keep its position, and then nothing is known to be uncommitted.
            is_lost = position is None and sink_input is not None and context.resumed
            output.resume(committed, [] if is_lost else self._journal.uncommitted(committed.writes))
            self._journal.forget()
            if output.has_text_of_others():
                self._check_existing_text()
            on_failure.pop_all()
        self._is_open = True

    def write(self, records: list[T], tag: Tag) -> None:
        try:
            data = self.encode(records) if records else b""
        except InputError:
            data = None
        self._add(b"".join(map(self._encode_or_reject, records)) if data is None else data)

    def write_text(self, text: str) -> None:
        self._add(self.encode_text(text))

    def is_terminal(self) -> bool:
        return os.isatty(self._output.fd)

    def flush(self) -> Any:
        if self._waiting or (self._input.ended and not self._output.place.begun):
            self._write_out()
        if self._context.durable:
            with explained(f"write {self._name}"):
                self._output.sync()
        return (_VERSION, *self._output.place)

    def close(self) -> None:
        if self._is_open:
            self._is_open = False
            with explained(f"write {self._name}"), ExitStack() as stack:
                stack.callback(self._output.close)
                stack.callback(self._journal.close)
                is_file = isinstance(self._output, OutputFile)
                if self._waiting or (self._ends_at_close and is_file and not self._output.place.begun):
                    self._write_out()

    def _check_for_new_run(self) -> None:
        sink_input = current_sink_input() or SinkInput()
        try:
            LockedFile(self.path, os.O_RDWR).close()
        except OSError as error:
            raise ConfigError(f"cannot write {self.path}: {error.strerror}") from None
        if os.path.getsize(self.path) and self.existing == "append":
            self._check_existing_text()
            ending_of(self.path)  # refuses a damaged packed file
        elif os.path.getsize(self.path) and self.existing is None and sink_input.endless:
            raise refuse_to_replace(self.path)

    def _open_output(self) -> OutputFile | OutputStream:
        inherited, durable = descriptor(self.path, 1), self._context.durable
        if inherited is None and (os.path.isfile(self.path) or not os.path.exists(self.path)):
            return OutputFile(self.path, self.existing, self._input, self._journal, durable=durable)
        fd = os.open(self.path, os.O_WRONLY) if inherited is None else os.dup(inherited)
        return OutputStream(fd, self._name, self._input, self._journal, durable=durable)

    def _encode_or_reject(self, record: T) -> bytes:
        try:
            return self.encode([record])
        except InputError as error:
            self._context.reject(record, error)
            return b""

    def _add(self, data: bytes) -> None:
        if data:
            self._waiting.append(data)
            self._waiting_bytes += len(data)
            if self._waiting_bytes >= _WRITE_BYTES:
                self._write_out()

    def _write_out(self) -> None:
        pieces, self._waiting, self._waiting_bytes = self._waiting, [], 0
        with explained(f"write {self._name}"):
            if self._output.start_write():
                pieces.insert(0, self.encode_text(self._lead_in()))
            data = b"".join(pieces)
            self._output.write(data if self._packer is None else self._packer.pack(data))

    def _lead_in(self) -> str:
        """What must come before the first records in a file, or after the text that others have put there."""
        ending = b""
        if self._output.has_text_of_others():
            self._check_existing_text()
            ending = ending_of(self.path)
        mark = self.encode_text("\ufeff") if self.charset.encoding.startswith("utf") else b""
        if ending in (b"", mark):
            return ("\ufeff" if self.charset.marked and not ending else "") + self.header()
        return "" if ending.endswith((self.encode_text("\n"), self.encode_text("\r"))) else "\n"

    def _check_existing_text(self) -> None:
        with text_of(self.path, self.charset, self._packer) as text:
            self.continue_text(text)
