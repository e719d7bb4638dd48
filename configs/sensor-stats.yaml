# Each sensor's count, least, mean and greatest value in each window:
#   iceflow run sensor-stats -p input=readings.csv
#   iceflow run sensor-stats -p input=mqtt://localhost -p topic='sensors/#' -p idle=10
# -p also sets lateness, timezone, unit, time_format, decimal, follow and more: see docs/apps.md.
app: sensor-stats
params: {input: null, output: "-", rejects: /dev/stderr, window: 60, sensor: sensor, time: time, value: value, topic: "#"}
flow: "iceflow.apps.sensor_stats:build"
