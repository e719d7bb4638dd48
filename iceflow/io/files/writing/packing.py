"""The packed formats that the name of an output file can ask for.

In each of them, packed pieces that are laid end to end make a valid file. A sink relies on that: it packs each write
by itself, so the file is whole wherever it is cut back to. The libraries are imported on first use.
"""

import importlib
import os
from typing import IO, NamedTuple


class Packer(NamedTuple):
    module: str  # one that has `compress` and `open`
    level: int

    def pack(self, data: bytes) -> bytes:
        library = importlib.import_module(self.module)
        if self.module == "lzma":
            return bytes(library.compress(data, preset=self.level))
        return bytes(library.compress(data, self.level))

    def open(self, path: str) -> IO[bytes]:
        file: IO[bytes] = importlib.import_module(self.module).open(path, "rb")
        return file


_BY_SUFFIX = {
    ".gz": Packer("gzip", 6),
    ".bz2": Packer("bz2", 9),
    ".xz": Packer("lzma", 3),  # higher levels only have a dictionary that is larger than a write
    ".zst": Packer("zstandard", 3),
}


def packer_for(path: str) -> Packer | None:
    return _BY_SUFFIX.get(os.path.splitext(path)[1].lower())
