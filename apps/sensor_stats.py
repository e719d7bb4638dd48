"""Computes the count, minimum, mean and maximum of each sensor's values in fixed windows, from CSV or MQTT."""

from operator import itemgetter
from typing import Any

import iceflow as ice
from iceflow.io.files.decoding.text import Charset
from iceflow.io.files.writing.output_file import Existing
from iceflow.io.notation import Notation
from iceflow.migration.format_1.apps.sensor_rows import parse_stored_rows

from .readers.sensors.csv_files import ReadingsSource
from .readers.sensors.readings import ReadingParser
from .readers.sensors.rejects import STANDARD_ERROR, Rejection, RejectsSink
from .readers.sensors.summaries import Summary, Windowing, merge, summary_of
from .readers.sensors.timestamps import RepeatedHour, Timestamps, Unit

STREAM_LATENESS = 5
FILE_LATENESS = 10**12  # so that a file or a pipe may be in any order


def row_of(result: tuple[tuple[str, tuple[float, float]], Summary]) -> tuple[Any, ...]:
    (sensor, (start, end)), (count, least, total, greatest) = result
    return sensor, start, end, count, least, total / count, greatest


def build(
    input: str,
    output: str = "-",
    rejects: str = "/dev/stderr",
    window: float = 60,
    lateness: float | None = None,
    idle: float | None = None,
    sensor: str = "sensor",
    time: str = "time",
    value: str = "value",
    timezone: str | None = None,
    decimal: str = ".",
    follow: bool = False,
    encoding: str = "utf-8",
    skip: int | None = None,
    delimiter: str | None = None,
    topic: str = "#",
    ca_file: str | None = None,
    unit: Unit | None = None,
    time_format: str | None = None,
    repeated_hour: RepeatedHour | None = None,
    thousands: str | None = None,
    max_ahead: float | None = None,
    columns: list[str] | None = None,
    header: bool | None = None,
    quote: str | None = None,
    fill: str | None = None,
    errors: str | None = None,
    existing: Existing = None,
) -> ice.Flow:
    notation, from_broker = Notation(decimal, thousands), "://" in input
    parser = ReadingParser(
        sensor, time, value, notation, Timestamps(notation, timezone, unit, time_format, repeated_hour)
    )
    flow, endless = ice.Flow("sensor-stats"), from_broker or follow
    read: ice.TSet[Any]
    if from_broker:
        if repeated_hour == "in-order":
            raise ice.ConfigError("repeated_hour=in-order is for files; have messages give their times with offsets")
        read = flow.source(ice.io.Mqtt(input, topic, format="json", ca_file=ca_file), name="read", on_error="divert")
        readings = read.map_batch(parser.of_messages, on_error="divert")
    else:
        if header is False and not columns:
            raise ice.ConfigError("without a header the columns need names, as in -p columns=sensor,time,value")
        table = ice.io.Csv(
            input,
            header=header is not False,
            columns=columns,
            delimiter="\t" if delimiter == "tab" else delimiter,
            quote=None if quote in ("none", "None") else quote or '"',
            skip=skip,
            fill=fill,
            follow=follow,
            encoding=encoding,
            errors=errors or "strict",
        )
        order_matters = follow or lateness is not None or repeated_hour == "in-order"
        only_order_decides = not follow and idle is None and max_ahead is None  # which readings are late or left out
        source = ReadingsSource(table, parser, Windowing(window, lateness) if only_order_decides else None)
        read = flow.source(source, name="read", instances=1 if order_matters else 2, on_error="divert")
        readings = parse_stored_rows(read, parser.of_rows)
    if lateness is None:
        lateness = STREAM_LATENESS if endless else FILE_LATENESS

    # One device with a wrong clock must not stop an endless run. Its readings are counted as skipped.
    timed = readings.with_time(
        itemgetter(1), lateness, idle, max_ahead=max_ahead, on_error="skip" if endless else "fail"
    )
    results = timed.map(summary_of).window(ice.Fixed(window)).reduce(merge, name="windows", instances=2)
    results.map(row_of).sink(ice.io.Lines(output, existing=existing), name="write")

    asked = rejects != STANDARD_ERROR
    rejection = Rejection(lateness, fatal=not endless and not asked)
    late = timed.late.map(rejection.late)
    rejected = late.merge(read.errors.map(rejection.bad), readings.errors.map(rejection.bad))
    rejected.sink(
        ice.io.Lines(rejects, existing=existing) if asked else RejectsSink(rejects, Charset()), name="rejects"
    )
    return flow
