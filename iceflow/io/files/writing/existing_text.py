"""Inspecting a file that a sink is about to append to. A file that appending would corrupt is refused."""

import io
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO

from iceflow.io.files.compression import MAGIC_BYTES, Compression, compression_of
from iceflow.io.files.decoding.blocks import encoding_from_bom, file_content
from iceflow.io.files.decoding.text import Charset
from iceflow.model.errors import ConfigError

_ENDING_BYTES = 8  # more than a line end or a byte-order mark takes in any encoding


@contextmanager
def text_of(path: str, charset: Charset, compression: Compression | None) -> Iterator[IO[str]]:
    """Yield the file's text after its byte-order mark. Raise unless the sink would write the file in the same way."""
    with _refusing_damage(path):
        with _open(path, compression) as file:
            start = file.read(MAGIC_BYTES)
        if found := compression_of(start):
            raise ConfigError(f"cannot add text to {path}, which is packed with {found.name}; give it that suffix")
        if (declared := encoding_from_bom(start)) not in ("", charset.encoding):
            raise ConfigError(f'cannot add to {path}, which is in another encoding; pass encoding="{declared}"')
        if start and not declared and charset.writes_bom and charset.encoding != "utf-8":
            raise ConfigError(f"cannot add to {path}, which has no byte-order mark; pass the encoding that it has")
        with _open(path, compression) as file:
            text = io.TextIOWrapper(file, charset.encoding, "replace", newline="")
            text.read(1 if declared else 0)
            yield text


def ending_of(path: str) -> bytes:
    """Return the last few bytes of the file's text. A compressed file is read in full, which also checks it."""
    with _refusing_damage(path), open(path, "rb") as file:
        if not compression_of(os.pread(file.fileno(), MAGIC_BYTES, 0)):
            file.seek(max(0, os.path.getsize(path) - _ENDING_BYTES))
            return file.read()
        ending = b""
        for block in file_content(path, file.fileno()):
            ending = (ending + block[-_ENDING_BYTES:])[-_ENDING_BYTES:]
        return ending


def _open(path: str, compression: Compression | None) -> IO[bytes]:
    return open(path, "rb") if compression is None else compression.open(path)


@contextmanager
def _refusing_damage(path: str) -> Iterator[None]:
    try:
        yield
    except ConfigError:
        raise
    except Exception as error:  # each compression library raises its own error for damaged data
        cause = str(error).partition("; ")[0]
        raise ConfigError(f"cannot add to {path}, which cannot be read ({cause}); mend it, or move it away") from None
