"""Records as Arrow columns. Only `extra` and `dicts` can be imported without `pyarrow`.

- `extra`: saying what to install.
- `dicts`: dict rows.
- `tables`: tables from rows, frames and other tables, and rows from tables.
- `arrays`: passing numbers between Arrow and NumPy.
- `engine`: evaluating expressions and grouping rows.
- `keys`: the key groups of a table's rows.
- `wire`: tables as bytes.
"""
