"""Parquet as a source and a sink. Only `connector` can be imported without `pyarrow`.

`source` gives the rows of the files that `reading` decodes, in `bands` if they are wide. `sink` makes `tables` of its
records and keeps them in a `spool`, from which `encoding` writes the file. `schemas` finds the one schema of tables
whose types differ.
"""
