"""Plain data: tags, times, graphs, and the encoding of records and keys."""
