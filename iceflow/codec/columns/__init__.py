"""Records as Arrow columns. Only `extra` and `dicts` can be imported without `pyarrow`.

- `extra`: saying what to install.
- `dicts`: dict rows.
- `tables`: tables from rows and from other tables, and rows from tables.
- `frames`: tables from what a user's code gives.
- `layouts`: doing without views and runs, and looking after dictionaries.
- `arrays`: passing numbers between Arrow and NumPy.
- `engine`: evaluating expressions and grouping rows.
- `keys`: the key groups of a table's rows.
- `wire`, `claims`: tables as bytes, and what such bytes claim to hold.
"""
