"""Runs one job. It is a script, a target for `iceflow run`, and the `flow` of a YAML config."""

import sys
from importlib import import_module

import iceflow as ice
from benchmarks.corners.data import Data
from benchmarks.corners.jobs import Checksum, Given, Job

GROUPS = ("steps", "timed", "hungry", "connectors", "apps")


def jobs_of(group: str) -> list[Job]:
    jobs: list[Job] = import_module(f"benchmarks.corners.{group}").JOBS
    return jobs


def _find(job: str, size: int, seed: int, keys: str) -> tuple[Job, Data]:
    group, _, name = job.partition(":")
    return next(found for found in jobs_of(group) if found.name == name), Data(size, seed, skewed=keys == "skewed")


def build(job: str, size: int, seed: int, keys: str) -> ice.Flow:
    """`job` is a group and a name, with a colon between them."""
    found, data = _find(job, size, seed, keys)
    flow = ice.Flow("corner", {"part": 0} if "tag" in found.name else None)
    assert found.flow is not None
    if (results := found.flow(Given(flow, data))) is not None:
        results.sink(Checksum(data.output))
    return flow


def main(how: str, job: str, size: str, seed: str, keys: str) -> None:
    found, data = _find(job, int(size), int(seed), keys)
    if how == "prepare":
        assert found.prepare is not None
        found.prepare(data)
    elif how == "python" and found.script is None:
        build(job, int(size), int(seed), keys).run(workers=2)
    elif (results := (found.plain if how == "plain" or found.script is None else found.script)(data)) is not None:
        data.output.write_text(f"{sum(map(hash, results))}\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
