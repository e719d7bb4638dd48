"""`FileSink`, the base of all sinks that write lines to a file or a stream."""

import fcntl
import os
from collections.abc import Mapping
from contextlib import ExitStack
from typing import IO, Any, TypeVar

from iceflow.codec.batch import RecordBatch
from iceflow.io.files.compression import COMPRESSIONS
from iceflow.io.files.decoding.text import Charset
from iceflow.io.files.paths import descriptor, os_errors_explained
from iceflow.io.files.writing.destination import CONVERT_IT, require_no_writer, require_writable, unwritable
from iceflow.io.files.writing.existing_text import ending_of, text_of
from iceflow.io.files.writing.file_locks import blaming_old_owner
from iceflow.io.files.writing.journal import Journal, JournalEntry, journal_of_file
from iceflow.io.files.writing.output_file import Existing, OutputFile, OutputPosition, refuse_to_replace
from iceflow.io.files.writing.output_stream import OutputStream
from iceflow.io.host_flags import will_run
from iceflow.io.positions import decode_position
from iceflow.model.errors import OR_SKIP, ConfigError, InputError
from iceflow.model.tags import Tag
from iceflow.runtime.actors.actor import Context
from iceflow.runtime.actors.connectors import SinkInput, current_sink_input
from iceflow.runtime.output.formatting import FormattedSink, Formatter

T = TypeVar("T")

_WRITE_BYTES = 2**20  # text is held back until the next flush, or until there is this much


class FileSink(FormattedSink[T]):
    """Encodes, compresses and writes the text that a subclass makes of the records.

    It writes to an `OutputFile` if the path names a regular file, and otherwise to an `OutputStream`. Each file gets
    its own byte-order mark and header, including one that is begun after a rotation.
    """

    splits = False

    def __init__(self, path: str, charset: Charset, existing: Existing = None) -> None:
        self.path = path
        self.charset = charset
        self.existing = existing
        self._name = "standard output" if path == "-" else path
        suffix = os.path.splitext(path)[1].lower()
        self._compression = next((compression for compression in COMPRESSIONS if compression.suffix == suffix), None)
        self._is_open = False
        self._waiting: list[bytes] = []
        self._waiting_bytes = 0

    def header(self) -> str:
        """Return the lines with which each file begins."""
        return ""

    def continue_text(self, text: IO[str]) -> None:
        """Prepare to append to a file whose content is `text`. Raise `ConfigError` if the records would not fit it."""

    def format(self, records: list[T]) -> str:
        """Return whole lines, each with its line end. Raise `unwritable(...)` if a record cannot be written.

        After an error the records are passed again one by one, so the message need be right only for a single record.
        """
        raise NotImplementedError

    def encode_plain(self, records: list[T]) -> bytes | None:
        """Do as `encode` does, without any state, or return None. Take only records that could also have been sent."""
        return None

    def formatter(self) -> Formatter | None:
        """A subclass may write or format in its own way, so it does not inherit its base's `encode_plain`."""
        return self._format_ahead if "encode_plain" in vars(type(self)) else None

    def _format_ahead(self, batch: RecordBatch) -> bytes | None:
        try:
            return self.encode_plain(batch.rows) if batch.columns is None else None
        except InputError:
            return None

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

    def unwritable(self, record: Any, cause: object, remedy: str = CONVERT_IT) -> InputError:
        """Return the error for a record that the format cannot hold."""
        return unwritable(self._name, record, cause, remedy)

    def stored_options(self) -> Mapping[str, object]:
        encoding = self.charset.encoding + (" with a byte-order mark" if self.charset.writes_bom else "")
        return {"encoding": encoding, "packing": self._compression and self._compression.module}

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
            return
        require_writable(self.path)
        if os.path.isfile(self.path) and will_run.get():
            self._check_for_new_run()

    def open(self, context: Context, position: Any) -> None:
        committed = OutputPosition() if position is None else decode_position(position, OutputPosition)
        sink_input = current_sink_input()
        self._context = context
        self._ends_at_close = sink_input is None  # without the engine, only `close` can say that the input has ended
        with (
            os_errors_explained(f"write {self._name}"),
            blaming_old_owner(self._name, taken_over=context.taken_over),
            ExitStack() as on_failure,
        ):
            if is_file := self._names_regular_file():
                self._journal = journal_of_file(context, sink_input, self.path, is_new=position is None)
            else:
                self._journal = Journal(context, sink_input, self.path)
            on_failure.callback(self._journal.close)
            self._journal.require_owner()
            output = OutputFile(self.path, self.existing, self._journal) if is_file else self._open_stream()
            self._output = output
            on_failure.callback(output.close)
            # A user's sink that wraps this one may not store its position. No write is then known to be uncommitted.
            is_lost = position is None and sink_input is not None and context.resumed
            self._resume(committed, [] if is_lost else self._journal.uncommitted(committed.writes))
            self._journal.truncate()
            if output.has_text_of_others():
                self._check_existing_text()
            on_failure.pop_all()
        self._is_open = True

    def write(self, records: list[T], tag: Tag) -> None:
        try:
            data = self.encode(records) if records else b""
        except InputError:
            data = None
        self.write_formatted(b"".join(map(self._encode_or_reject, records)) if data is None else data)

    def write_text(self, text: str) -> None:
        self.write_formatted(self.encode_text(text))

    def write_formatted(self, data: bytes) -> None:
        if data:
            self._waiting.append(data)
            self._waiting_bytes += len(data)
            if self._waiting_bytes >= _WRITE_BYTES:
                self._write_out()

    def is_terminal(self) -> bool:
        return os.isatty(self._output.fd)

    def flush(self) -> Any:
        if self._waiting or (self._journal.input.ended and not self._output.position.begun):
            self._write_out()
        if self._context.durable:
            with os_errors_explained(f"write {self._name}"):
                self._output.sync()
        return tuple(self._output.position)

    def close(self) -> None:
        if self._is_open:
            self._is_open = False
            with os_errors_explained(f"write {self._name}"), ExitStack() as stack:
                stack.callback(self._journal.close)
                stack.callback(self._output.close)
                is_file = isinstance(self._output, OutputFile)
                if self._waiting or (self._ends_at_close and is_file and not self._output.position.begun):
                    self._write_out()

    def _check_for_new_run(self) -> None:
        """Refuse an existing file that another run is writing, or that this run may neither append to nor replace."""
        sink_input = current_sink_input() or SinkInput()
        require_no_writer(self.path, self.path)
        if os.path.getsize(self.path) and self.existing == "append":
            self._check_existing_text()
            ending_of(self.path)  # refuses a damaged packed file
        elif os.path.getsize(self.path) and self.existing is None and sink_input.endless:
            raise refuse_to_replace(self.path)

    def _names_regular_file(self) -> bool:
        return descriptor(self.path, 1) is None and (os.path.isfile(self.path) or not os.path.exists(self.path))

    def _resume(self, committed: OutputPosition, uncommitted: list[JournalEntry]) -> None:
        try:
            self._output.resume(committed, uncommitted)
        except (InputError, ConfigError) as error:
            if not self._context.loss_accepted:
                raise
            self._output.position = OutputPosition(committed.writes, begun=True)  # it adds to whatever is there
            cause = str(error).partition("; ")[0].removesuffix(", so the run cannot resume")
            self._context.report_problem("dropped", f"a forced takeover may have lost or repeated lines: {cause}")

    def _open_stream(self) -> OutputStream:
        inherited = descriptor(self.path, 1)
        fd = os.open(self.path, os.O_WRONLY) if inherited is None else os.dup(inherited)
        return OutputStream(fd, self._name, self._journal)

    def _encode_or_reject(self, record: T) -> bytes:
        try:
            return self.encode([record])
        except InputError as error:
            self._context.reject(record, error)
            return b""

    def _write_out(self) -> None:
        pieces, self._waiting, self._waiting_bytes = self._waiting, [], 0
        with os_errors_explained(f"write {self._name}"):
            self._journal.require_owner()
            if self._output.start_write():
                pieces.insert(0, self.encode_text(self._preamble()))
            data = b"".join(pieces)
            self._output.write(data if self._compression is None else self._compression.compress(data))

    def _preamble(self) -> str:
        """Return the byte-order mark and header for a new file, or the line end that an existing file's text lacks."""
        ending = b""
        if self._output.has_text_of_others():
            self._check_existing_text()
            ending = ending_of(self.path)
        mark = self.encode_text("\ufeff") if self.charset.encoding.startswith("utf") else b""
        if ending in (b"", mark):
            return ("\ufeff" if self.charset.writes_bom and not ending else "") + self.header()
        return "" if ending.endswith((self.encode_text("\n"), self.encode_text("\r"))) else "\n"

    def _check_existing_text(self) -> None:
        with text_of(self.path, self.charset, self._compression) as text:
            self.continue_text(text)
