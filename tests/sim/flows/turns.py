"""Turns that are full after a few results, for both kinds of seed."""

from random import Random

# Limits that flows this small would never reach. With these values, work is postponed all the time.
TINY_TURNS = {
    "iceflow.runtime.output.expander._TURN_RESULTS": 3,
    "iceflow.runtime.output.expander._FIRST_PIECE": 1,
    "iceflow.runtime.output.expander._LARGEST_PIECE": 2,
    "iceflow.runtime.output.piece_size._LARGE_RESULT_BYTES": 0,
    "iceflow.runtime.output.piece_size._LARGE_GROWTH": 0,
    "iceflow.runtime.output.expansion.WHOLE_RESULTS": 1,
    "iceflow.runtime.output.expansion._FEW_RESULTS": 1,
    "iceflow.runtime.output.postponed._MOST_RECORDS": 2,
    "iceflow.operators.basic.Operator.most_results": 2,
    "iceflow.operators.basic._LARGEST_PORTION": 2,
}


def has_tiny_turns(seed):
    return Random(f"turns {seed}").random() < 0.3


def streamed(tset):
    """Give the same records, by way of steps that fill a tiny turn. Each call of the second is a long one."""
    return tset.flat_map(lambda record: [record]).flat_map(_itself)


def _itself(record):
    yield record
