"""The readers behind the bundled apps, which are internal. They build on the file source in `iceflow.io.files`.

`tables` reads files with one row on each line. `numbers` and `libsvm` make arrays of such rows, which `labelled_rows`
scales for learning. `graphs` reads edge files, and `sensors` reads measurements.
"""
