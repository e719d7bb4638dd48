"""The jobs for the sources and sinks."""

from benchmarks.corners.connectors import files, mqtt, streams

JOBS = [*files.JOBS, *streams.JOBS, *mqtt.JOBS]
