"""A pinned store: its rows and the files beside it as they were at one moment, which stay readable while it goes on."""

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import TypeAlias

Rows: TypeAlias = Iterator[tuple[bytes, bytes]]

_BLOCK_BYTES = 2**20


class PinnedStore:
    """`rows()` gives all rows, in the same order each time. `release` lets go of whatever that needs.

    The files in `directory` are opened now and read later, up to their present sizes. So a file that is deleted or
    appended to meanwhile is read as it was. Connectors overwrite only files whose later contents do no harm.
    """

    def __init__(
        self, rows: Callable[[], Rows], directory: Path | None, release: Callable[[], None] | None = None
    ) -> None:
        self.rows = rows
        self._files: list[tuple[bytes, int, int]] = []  # the relative path, the descriptor and the size of each
        with ExitStack() as resources:
            if release is not None:
                resources.callback(release)
            for path in filter(Path.is_file, sorted(directory.rglob("*"))) if directory else ():
                with suppress(FileNotFoundError):
                    file = resources.enter_context(path.open("rb")).fileno()
                    self._files.append((os.fsencode(path.relative_to(directory or "")), file, os.fstat(file).st_size))
            self._resources = resources.pop_all()

    def file_blocks(self) -> Rows:
        """Yield each file's relative path with each of its blocks. An empty file has one empty block."""
        for name, file, size in self._files:
            for offset in range(0, size or 1, _BLOCK_BYTES):
                yield name, os.pread(file, min(_BLOCK_BYTES, size - offset), offset)

    def close(self) -> None:
        self._resources.close()
