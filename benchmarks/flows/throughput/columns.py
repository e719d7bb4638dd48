"""Each sensor's count, least, mean and greatest value in each minute, on columns. Files are CSV or Parquet."""

import iceflow as ice

TYPES = {"sensor": str, "time": float, "value": float}


def build(input: str, output: str, window: int, lateness: int) -> ice.Flow:
    flow, is_csv = ice.Flow("columns"), input.endswith(".csv")
    readings = flow.source(ice.io.Csv(input, types=TYPES) if is_csv else ice.io.Parquet(input), instances=2)
    windows = readings.with_time("time", lateness).group_by("sensor").window(ice.Fixed(window))
    results = windows.aggregate(
        n=ice.agg.count(), low=ice.agg.min("value"), mean=ice.agg.mean("value"), high=ice.agg.max("value")
    )
    results.sink(ice.io.Csv(output) if is_csv else ice.io.Parquet(output))
    return flow
