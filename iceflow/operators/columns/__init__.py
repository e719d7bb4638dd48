"""The steps that work on Arrow columns. They take dict rows too.

These modules can be imported without `pyarrow`:

- `functions`: `with_time("column")`, `select` of names, and `map_arrow`.
- `grouping`: what `group_by` and `aggregate` were asked for.
- `accumulators`: aggregating row by row, for the windows that columns cannot serve.

These need it:

- `expressions`: `filter` and `select` with expressions.
- `times`: a column's event times, and the windows that they fall into.
- `partials`: partial aggregates as columns: merging them, and turning them into results.
- `lifting`: making partial aggregates of records, before the shuffle.
- `chunks`: keeping partial aggregates on disk.
- `actors`: the actors behind `aggregate`.
"""
