"""The steps that work on columns.

- `stateless`: `filter` with an expression, `select` and `map_arrow`.
- `aggregation`: `group_by`, `window` and `aggregate`.

Where a point's schema is known, each step is tried on an empty table when it is added, so that a wrong name or type is
refused at the user's own line.
"""
