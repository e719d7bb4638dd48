"""The encodings of the types that msgpack lacks.

`extensions` explains the format, and `registry` finds the encoding for a type. The `*_types` modules cover the standard
library, NumPy, pandas and Polars. `record_classes` and `class_layouts` cover users' own classes.
"""
