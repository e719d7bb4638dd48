"""Times every step, connector and app beside plain Python, and prints the worst ratios first.

`jobs` says what a job is, and `data` makes the inputs. The jobs are in `steps`, `timed`, `hungry`, `connectors` and
`apps`. `child` runs one of them in a process of its own.
"""
