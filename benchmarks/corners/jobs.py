"""What a job is: the same work as an IceFlow flow and as plain Python, with results that must agree."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from zlib import crc32

import iceflow as ice
from benchmarks.corners.data import Data, Pair


class Generated(ice.io.Source[Pair]):
    """Gives `Data.pairs`. Its instances take the blocks in turns."""

    splits = plain_records = True

    def __init__(self, data: Data, stream: int) -> None:
        self._data, self._stream = data, stream

    def open(self, context: ice.Context, position: Any) -> None:
        self._next, self._stride = context.instance - 1 if position is None else position, context.instances

    def read(self) -> list[Pair] | None:
        number, self._next = self._next, self._next + self._stride
        return self._data.block(number, self._stream) if number < self._data.blocks else None

    def position(self) -> Any:
        return self._next


class Checksum(ice.io.Sink[Any]):
    """Adds up the hashes of the records. Run it with `PYTHONHASHSEED` set."""

    def __init__(self, output: Path) -> None:
        self._output, self._sum = output, 0

    def open(self, context: ice.Context, position: Any) -> None:
        self._sum = position or 0

    def write(self, records: Iterable[Any], tag: ice.Tag) -> None:
        self._sum += sum(map(hash, records))

    def flush(self) -> int:
        return self._sum

    def close(self) -> None:
        self._output.write_text(f"{self._sum}\n")


class Given:
    """What a job builds its flow from."""

    def __init__(self, flow: ice.Flow, data: Data) -> None:
        self.flow, self.data = flow, data

    def pairs(self, stream: int = 0, instances: int = 2, **options: Any) -> ice.TSet[Any]:
        return self.flow.source(Generated(self.data, stream), instances=instances, **options)

    def events(self, stream: int = 0) -> ice.TSet[Any]:
        """Return the pairs, each with its number as its event time."""
        return self.pairs(stream).with_time(lambda pair: pair[1], lateness=10)

    def items(self, records: Iterable[Any], **options: Any) -> ice.TSet[Any]:
        return self.flow.source(ice.io.Items(records), **options)


def digest_of_lines(output: Path) -> object:
    """Return a value that is the same for the same lines in any order."""
    with output.open("rb") as lines:
        return sum(map(crc32, lines))


@dataclass(frozen=True)
class Job:
    """`flow` returns a TSet and `plain` the same hashable records, or else both write `Data.output` and return None.

    In place of a flow, `app` gives the name and the parameters of a bundled app, or `script` does the job by itself.
    """

    name: str
    plain: Callable[[Data], Iterable[Any] | None]
    flow: Callable[[Given], ice.TSet[Any] | None] | None = None
    size: int = 300_000  # the large one
    has_keys: bool = False  # it is run with skewed keys too
    app: Callable[[Data], tuple[str, dict[str, object]]] | None = None
    is_new: bool = False  # release 0.1.0 cannot run this `app`, so it has no baseline
    script: Callable[[Data], Iterable[Any] | None] | None = None
    prepare: Callable[[Data], None] | None = None  # writes the input files into `Data.directory`
    digest: Callable[[Path], object] = digest_of_lines  # of `Data.output`
    # With `per_record`, its cost is given for each record and not as a ratio, since plain Python has no such work.
    per_record: bool = False
