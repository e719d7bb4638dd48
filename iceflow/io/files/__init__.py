"""The connectors for files, globs and pipes: `lines`, `jsonl`, `csv` and `parquet`.

The text formats share one source and one sink. Input goes from `reading` or `following`, which choose the bytes,
through `decoding`, which makes lines of them, to the format. Output goes from the format through `writing`.
"""
