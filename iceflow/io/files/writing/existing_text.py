"""What a sink must know about the text in a file before it adds to it. A file that would be spoiled is refused."""

import codecs
import io
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO

from iceflow.io.files.decoding.blocks import BLOCK_BYTES
from iceflow.io.files.decoding.text import Charset
from iceflow.io.files.decoding.unpacking import MAGIC_BYTES, Unpacker, packing_of
from iceflow.io.files.writing.packing import Packer
from iceflow.model.errors import ConfigError

_ENDING_BYTES = 8  # more than a line end or a byte-order mark takes in any encoding
_MARKS = {  # longest first, because that of UTF-32 begins with that of UTF-16
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF8: "utf-8",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
}


@contextmanager
def text_of(path: str, charset: Charset, packer: Packer | None) -> Iterator[IO[str]]:
    """The file's text, after its byte-order mark, which must agree with `charset`."""
    with _refusing_damage(path):
        with _open(path, packer) as file:
            start = file.read(MAGIC_BYTES)
        if (packing := packing_of(start)) is not None:
            raise ConfigError(f"cannot add text to {path}, which is packed with {packing.name}; give it that suffix")
        mark = next((mark for mark in _MARKS if start.startswith(mark)), b"")
        if mark and _MARKS[mark] != charset.encoding:
            raise ConfigError(f'cannot add to {path}, which is in another encoding; pass encoding="{_MARKS[mark]}"')
        if start and not mark and charset.marked and charset.encoding != "utf-8":
            raise ConfigError(f"cannot add to {path}, which has no byte-order mark; pass the encoding that it has")
        with _open(path, packer) as file:
            file.read(len(mark))
            yield io.TextIOWrapper(file, charset.encoding, "replace", newline="")


def ending_of(path: str) -> bytes:
    """The last few bytes of the file's text. A packed file is read through for them, and so is seen to be whole."""
    with _refusing_damage(path), open(path, "rb") as file:
        if (packing := packing_of(file.read(MAGIC_BYTES))) is None:
            file.seek(max(0, os.path.getsize(path) - _ENDING_BYTES))
            return file.read()
        file.seek(0)
        unpacker, ending = Unpacker(path, packing, BLOCK_BYTES), b""
        while data := file.read(BLOCK_BYTES):
            for block in unpacker.unpack(data):
                ending = (ending + block[-_ENDING_BYTES:])[-_ENDING_BYTES:]
        unpacker.finish()
        return ending


def _open(path: str, packer: Packer | None) -> IO[bytes]:
    return open(path, "rb") if packer is None else packer.open(path)


@contextmanager
def _refusing_damage(path: str) -> Iterator[None]:
    try:
        yield
    except ConfigError:
        raise
    except Exception as error:  # each library has its own for damaged data
        cause = str(error).partition("; ")[0]
        raise ConfigError(f"cannot add to {path}, which cannot be read ({cause}); mend it, or move it away") from None
