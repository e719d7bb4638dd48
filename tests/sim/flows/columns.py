"""Steps on columns, for both kinds of seed."""

# Limits that flows this small would never reach. With these values, chunks are cut and merged all the time.
SMALL_CHUNKS = {
    "iceflow.operators.columns.chunks._MOST_ROWS": 7,
    "iceflow.operators.columns.chunks._SMALL_ROWS": 3,
    "iceflow.operators.columns.chunks._MOST_SMALL": 2,
    "iceflow.operators.columns.chunks._LEAST_TO_MERGE": 2,
    "iceflow.operators.columns.actors._ROWS_AT_ONCE": 10,
    "iceflow.operators.columns.lifting._LEAST_TO_MERGE": 1,
}
