"""A short, seeded form of `python -m tests.fuzz`."""

import copy
import os
import subprocess
import sys
from collections import Counter
from pathlib import Path
from random import Random

import msgpack
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from iceflow.codec.records import encode_records
from tests.codec.test_records import values
from tests.forwarder.damage import damaged
from tests.fuzz.targets import TARGETS, Target, attempt

seeded = settings(derandomize=True, deadline=None, database=None)
every_target = pytest.mark.parametrize("target", TARGETS.values(), ids=TARGETS)


@every_target
def test_the_samples_are_good_inputs(target):
    assert all(attempt(target, sample) for sample in target.samples)


@every_target
def test_damaged_inputs_parse_or_are_malformed_within_bounds(target):
    random = Random(1)
    outcomes = Counter(attempt(target, damaged(random.choice(target.samples), random)) for _ in range(2000))
    assert min(outcomes[True], outcomes[False]) > 50


@seeded
@given(st.lists(values, max_size=3), st.integers())
def test_any_batch_parses_and_its_damaged_copies_do_no_harm(batch, seed):
    random, raw = Random(seed), encode_records(batch)
    assert attempt(TARGETS["records"], b"\0\0" + raw)
    for _ in range(10):
        attempt(TARGETS["records"], b"\0\0" + damaged(raw, random))


def test_columns_with_bytes_overwritten_parse_or_are_malformed_within_bounds():
    """Arrow refuses at once what has been shifted, so this keeps every byte in its place."""
    random, target = Random(1), TARGETS["columns"]
    outcomes = Counter()
    for _ in range(int(os.environ.get("ICEFLOW_FUZZ_ROUNDS", 1000))):
        data = bytearray(random.choice(target.samples))
        for _ in range(random.randint(1, 3)):
            data[random.randrange(1, len(data))] = random.choice(
                [0, 1, 127, 255, random.randrange(32), random.randrange(256)]
            )
        outcomes[attempt(target, bytes(data))] += 1
    assert min(outcomes[True], outcomes[False]) > 50


def places_in(tree):
    for index, branch in enumerate(tree):
        yield tree, index
        if type(branch) is list:
            yield from places_in(branch)


@pytest.mark.parametrize("name", ["types", "timed"])
def test_forms_whose_items_are_of_other_types_parse_or_are_malformed_within_bounds(name):
    """Damage to bytes seldom leaves good MessagePack, so this puts parts of one form in the place of another's."""
    random, target = Random(1), TARGETS[name]
    trees = [msgpack.unpackb(sample[2:], strict_map_key=False) for sample in target.samples if sample[:2] == b"\0\0"]
    spares = [tree[index] for whole in trees for tree, index in places_in(whole)]
    extremes = [None, -1, 0, 2**31, 2**63, 1e308, "", "9" * 99, [], {}]
    outcomes = Counter()
    for _ in range(int(os.environ.get("ICEFLOW_FUZZ_ROUNDS", 2000))):
        whole = copy.deepcopy(random.choice(trees))
        tree, index = random.choice(list(places_in(whole)))
        tree[index] = random.choice(random.choice([spares, extremes]))
        outcomes[attempt(target, b"\0\0" + msgpack.packb(whole))] += 1
    assert min(outcomes[True], outcomes[False]) > 50


def test_other_exceptions_and_large_allocations_count_as_findings():
    with pytest.raises(IndexError):
        attempt(Target(lambda data: data[5], []), b"")
    with pytest.raises(AssertionError, match="memory"):
        attempt(Target(lambda data: bytes(2**26), []), b"")


def test_the_command_fuzzes_a_target(tmp_path):
    command = [sys.executable, "-m", "tests.fuzz", "manifests", "--seconds", "0.2", "--work", tmp_path]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, check=True)
    assert done.stdout.startswith("manifests: nothing found")
