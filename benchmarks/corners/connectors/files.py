"""The jobs that read and write files and pipes, and those for `Items`."""

import csv
import gzip
import json
import subprocess
import sys
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any
from zlib import crc32

import iceflow as ice
from benchmarks.corners.data import Data
from benchmarks.corners.jobs import Checksum, Given, Job
from benchmarks.corners.timed import as_row, as_tuple

COLUMNS = ["key", "time"]
TYPES = {"key": str, "time": int}
LINES_A_FILE = 20


def input_of(data: Data) -> Path:
    return data.directory / "input"


def lines_of(data: Data) -> Iterator[str]:
    return (f"{key}\t{number}\n" for key, number in data.pairs())


def write_lines(data: Data, path: Path, opener: Callable[..., Any] = open) -> None:
    with opener(path, "wt") as file:
        file.writelines(lines_of(data))


def write_gzip(data: Data, path: Path) -> None:
    write_lines(data, path, partial(gzip.open, compresslevel=6))


def write_csv(data: Data, path: Path) -> None:
    with path.open("w", newline="") as file:
        csv.writer(file, lineterminator="\n").writerows(chain([COLUMNS], data.pairs()))


def write_jsonl(data: Data, path: Path) -> None:
    encode = json.JSONEncoder(separators=(",", ":")).encode
    with path.open("w") as file:
        file.writelines(encode(as_row(pair)) + "\n" for pair in data.pairs())


def write_parquet(data: Data, path: Path) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    rows = map(as_row, data.pairs())
    with pq.ParquetWriter(path, pa.schema({"key": pa.string(), "time": pa.int64()})) as writer:
        while group := list(islice(rows, 100_000)):
            writer.write_table(pa.Table.from_pylist(group))


def read_lines(path: Path, opener: Callable[..., Any] = open) -> Iterator[str]:
    with opener(path, "rt") as file:
        for line in file:
            yield line.rstrip("\n")


def read_csv(path: Path) -> Iterator[tuple[str, ...]]:
    with path.open(newline="") as file:
        yield from map(as_tuple, csv.DictReader(file))


def read_typed_csv(path: Path) -> Iterator[tuple[str, int]]:
    with path.open(newline="") as file:
        yield from ((key, int(time)) for key, time in islice(csv.reader(file), 1, None))


def read_jsonl(path: Path) -> Iterator[tuple[Any, ...]]:
    with path.open() as file:
        yield from map(as_tuple, map(json.loads, file))


def read_parquet(path: Path) -> Iterator[tuple[Any, ...]]:
    import pyarrow.parquet as pq

    for batch in pq.ParquetFile(path).iter_batches():
        yield from map(as_tuple, batch.to_pylist())


def reading(
    name: str,
    write: Callable[[Data, Path], None],
    read: Callable[[Path], Iterable[Any]],
    connector: Callable[[Path], Any],
    size: int,
    *,
    gives_dicts: bool = True,
) -> Job:
    def flow(given: Given) -> ice.TSet[Any]:
        records: ice.TSet[Any] = given.flow.source(connector(input_of(given.data)))
        return records.map(as_tuple) if gives_dicts else records

    return Job(f"read {name}", lambda d: read(input_of(d)), flow, size, prepare=lambda d: write(d, input_of(d)))


def writing(
    name: str, write: Callable[[Data, Path], None], connector: Callable[[Path], Any], *, dicts: bool, **options: Any
) -> Job:
    def flow(given: Given) -> None:
        (given.pairs().map(as_row) if dicts else given.pairs()).sink(connector(given.data.output))

    return Job(f"write {name}", lambda d: write(d, d.output), flow, **options)


def compressed(output: Path) -> Path:
    """Return a name for the output that asks for gzip."""
    link = output.with_suffix(".gz")
    if not link.is_symlink():
        link.symlink_to(output)
    return link


def digest_of_gzip(output: Path) -> object:
    with gzip.open(output) as lines:
        return sum(map(crc32, lines))


def digest_of_parquet(output: Path) -> object:
    """Read it in another process, since this one must stay small."""
    code = f"import {__name__} as m, sys; print(sum(map(hash, m.read_parquet(sys.argv[1]))))"
    return subprocess.run([sys.executable, "-c", code, output], check=True, capture_output=True).stdout


def write_small_files(data: Data) -> None:
    """Write `size` files."""
    input_of(data).mkdir()
    lines = lines_of(Data(data.size * LINES_A_FILE, data.seed, skewed=data.skewed))
    for number in range(data.size):
        (input_of(data) / f"{number}.txt").write_text("".join(islice(lines, LINES_A_FILE)))


def write_ragged_csv(data: Data) -> None:
    """Write two good rows, and between them one of `size` bytes with far too many fields."""
    with input_of(data).open("w") as file:
        file.write("key,time\nfirst,1\n")
        for start in range(0, data.size, 10**6):
            file.write("x," * (min(data.size - start, 10**6) // 2))
        file.write("x\nlast,2\n")


def read_ragged_csv(data: Data) -> Iterator[tuple[str, ...]]:
    return (tuple(line.split(",")) for line in islice(read_lines(input_of(data)), 1, None) if line.count(",") == 1)


def write_input(data: Data) -> None:
    write_lines(data, input_of(data))


def plain_from_pipe(data: Data) -> Iterator[str]:
    with subprocess.Popen(["cat", input_of(data)], stdout=subprocess.PIPE, text=True) as cat:
        for line in cat.stdout or ():
            yield line.rstrip("\n")


def from_pipe(data: Data) -> None:
    with subprocess.Popen(["cat", input_of(data)], stdout=subprocess.PIPE) as cat:
        assert cat.stdout is not None
        flow = ice.Flow("pipe")
        flow.source(ice.io.Lines(f"/dev/fd/{cat.stdout.fileno()}")).sink(Checksum(data.output))
        flow.run(workers=2)


def plain_to_pipe(data: Data) -> None:
    with data.output.open("w") as file, subprocess.Popen("cat", stdin=subprocess.PIPE, stdout=file, text=True) as cat:
        assert cat.stdin is not None
        cat.stdin.writelines(lines_of(data))


def to_pipe(data: Data) -> None:
    with data.output.open("w") as file, subprocess.Popen("cat", stdin=subprocess.PIPE, stdout=file) as cat:
        assert cat.stdin is not None
        flow = ice.Flow("pipe")
        Given(flow, data).pairs().sink(ice.io.Lines(f"/dev/fd/{cat.stdin.fileno()}"))
        flow.run(workers=2)


def as_table(data: Data) -> Any:
    import pyarrow as pa

    return pa.concat_tables(pa.Table.from_pylist(list(map(as_row, data.block(n)))) for n in range(data.blocks))


def plain_table(data: Data) -> Iterator[Any]:
    return (as_tuple(row) for batch in as_table(data).to_batches() for row in batch.to_pylist())


JOBS = [
    reading("Lines", write_lines, read_lines, ice.io.Lines, 1_500_000, gives_dicts=False),
    reading("gzip", write_gzip, lambda path: read_lines(path, gzip.open), ice.io.Lines, 1_000_000, gives_dicts=False),
    reading("Csv", write_csv, read_csv, ice.io.Csv, 200_000),
    reading("Csv, typed", write_csv, read_typed_csv, lambda path: ice.io.Csv(path, types=TYPES), 400_000),
    reading("Jsonl", write_jsonl, read_jsonl, ice.io.Jsonl, 200_000),
    reading("Jsonl, typed", write_jsonl, read_jsonl, lambda path: ice.io.Jsonl(path, types=TYPES), 300_000),
    reading("Parquet", write_parquet, read_parquet, ice.io.Parquet, 400_000),
    Job(
        "read small files",
        lambda d: chain.from_iterable(map(read_lines, sorted(input_of(d).glob("*.txt")))),
        lambda g: g.flow.source(ice.io.Lines(input_of(g.data) / "*.txt")),
        1000,
        prepare=write_small_files,
    ),
    Job(
        "read a ragged Csv row",
        read_ragged_csv,
        lambda g: g.flow.source(ice.io.Csv(input_of(g.data)), on_error="skip").map(as_tuple),
        20_000_000,
        prepare=write_ragged_csv,
    ),
    Job(
        "follow a file",
        lambda d: islice(read_lines(input_of(d)), d.size),
        lambda g: g.flow.source(ice.io.Lines(input_of(g.data), follow=True)).take(g.data.size),
        1_000_000,
        prepare=write_input,
    ),
    Job("read a pipe", plain_from_pipe, size=1_000_000, script=from_pipe, prepare=write_input),
    Job("Items: list", lambda d: list(d.pairs()), lambda g: g.items(list(g.data.pairs())), 150_000),
    Job("Items: generator", Data.pairs, lambda g: g.items(g.data.pairs()), 200_000),
    Job("Items: table", plain_table, lambda g: g.items(as_table(g.data)).map(as_tuple), 200_000),
    writing("Lines", write_lines, ice.io.Lines, dicts=False, size=600_000),
    writing("gzip", write_gzip, lambda path: ice.io.Lines(compressed(path)), dicts=False, digest=digest_of_gzip),
    writing("Csv", write_csv, ice.io.Csv, dicts=True, size=200_000),
    writing("Jsonl", write_jsonl, ice.io.Jsonl, dicts=True, size=400_000),
    writing("Parquet", write_parquet, ice.io.Parquet, dicts=True, size=200_000, digest=digest_of_parquet),
    Job("write a pipe", plain_to_pipe, size=500_000, script=to_pipe),
]
