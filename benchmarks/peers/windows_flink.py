"""The windows in Flink SQL, streaming, with a parallelism of 2. Usage: INPUT.csv OUTPUT_DIRECTORY WINDOW LATENESS."""

import sys

from pyflink.table import EnvironmentSettings, TableEnvironment

source, target, window, lateness = sys.argv[1:]
env = TableEnvironment.create(EnvironmentSettings.in_streaming_mode())
env.get_config().set("parallelism.default", "2")
env.get_config().set("table.local-time-zone", "UTC")
# Flink's CSV format knows no header. That line is read as a row without a time, and is then filtered out.
env.execute_sql(f"""
    create table readings (
        sensor string, t double, v double,
        at_time as to_timestamp_ltz(cast(coalesce(t, 0) * 1000 as bigint), 3),
        watermark for at_time as at_time - interval '{lateness}' second)
    with ('connector' = 'filesystem', 'path' = '{source}', 'format' = 'csv', 'csv.ignore-parse-errors' = 'true')""")
env.execute_sql(f"""
    create table results (sensor string, opened bigint, closed bigint, n bigint, low double, mean double, high double)
    with ('connector' = 'filesystem', 'path' = '{target}', 'format' = 'csv')""")
env.execute_sql(f"""
    insert into results
    select sensor,
        timestampdiff(second, timestamp '1970-01-01 00:00:00', window_start),
        timestampdiff(second, timestamp '1970-01-01 00:00:00', window_end),
        count(*), min(v), avg(v), max(v)
    from table(tumble((select * from readings where t is not null), descriptor(at_time), interval '{window}' second))
    group by sensor, window_start, window_end""").wait()
