"""The input of `sensor_stats`: parsing readings and their times, and reporting those that are bad or late."""
