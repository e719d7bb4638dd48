"""The jobs for the sources and sinks."""

from benchmarks.corners.jobs import Job

JOBS: list[Job] = []
