"""CSV as a source and a sink. `rows` splits lines into fields, also for the readers of the bundled apps."""
