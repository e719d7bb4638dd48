"""The jobs for the bundled apps."""

from benchmarks.corners.jobs import Job

JOBS: list[Job] = []
