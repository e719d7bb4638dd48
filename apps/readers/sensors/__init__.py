"""The input of `sensor_stats`: parsing and summarising readings, and reporting those that are bad or late."""
