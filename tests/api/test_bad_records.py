"""`on_error`: a bad record fails the flow, is skipped and counted, or is diverted to `errors`."""

import asyncio
import operator
from collections import Counter

import pyarrow as pa
import pytest

import iceflow as ice
from iceflow.testing import ListSink, ListSource, Simulation
from tests.sim.world import Collect, Listed, simulate

TEXTS = ["1", "two", "3", "", "5", "6", "7", "8", "nine", "10"]
GOOD, BAD = [1, 3, 5, 6, 7, 8, 10], ["", "nine", "two"]


async def slow_int(text):
    await asyncio.sleep(0.001)
    return int(text)


def halfway(text):
    yield None
    yield int(text)


def once(texts):
    return texts.flow.source(ListSource([0])).cache()


def with_state(texts, fn, **options):
    results = texts.key_by(len).stateful(fn, 0, **options)
    return results, second


def second(pair):
    return pair[1]


async def count_slowly(count, text):
    return count + 1, [await slow_int(text)]


def ints_in(table):
    return pa.table({"n": [int(text) for text in table["text"].to_pylist()]})


def text_in(record):
    """The text that a diverted record came from."""
    return record["text"] if isinstance(record, dict) else record[1] if isinstance(record, tuple) else record


# Each gives the step's result, and how to get the number back from one of its records.
STEPS = {
    "map": lambda texts, **o: (texts.map(int, **o), int),
    "async map": lambda texts, **o: (texts.map(slow_int, **o), int),
    "concurrent map": lambda texts, **o: (texts.map(slow_int, concurrency=3, retries=1, **o), int),
    "flat_map": lambda texts, **o: (texts.flat_map(lambda text: map(int, [text]), **o), int),
    "filter": lambda texts, **o: (texts.filter(int, **o), int),
    "key_by": lambda texts, **o: (texts.key_by(int, **o), operator.itemgetter(0)),
    "map_batch": lambda texts, **o: (texts.map_batch(lambda batch: (int(text) for text in batch), size=4, **o), int),
    "side input": lambda texts, **o: (texts.map(lambda text, _: int(text), inputs={"_": once(texts)}, **o), int),
    "with_time": lambda texts, **o: (texts.with_time(int, **o), int),
    "stateful": lambda texts, **o: with_state(texts, lambda count, text: (count + 1, [int(text)]), **o),
    "process": lambda texts, **o: (texts.key_by(len).process(lambda ctx, text: [int(text)], **o), second),
    "distinct": lambda texts, **o: (texts.distinct(int, **o), int),
    "map_arrow": lambda texts, **o: (
        texts.map(lambda text: {"text": text}).map_arrow(ints_in, **o),
        operator.itemgetter("n"),
    ),
    "async stateful": lambda texts, **o: with_state(texts, count_slowly, **o),
}
EACH_STEP = pytest.mark.parametrize("step", STEPS)


def outcome(wire, records=TEXTS, **options):
    """The records of each TSet that `wire` gives, and the sum of all counters."""
    flow = ice.Flow("bad")
    tsets = wire(flow.source(records if hasattr(records, "read") else ListSource(records), name="read", **options))
    sinks = [ListSink() for _ in tsets]
    for tset, sink in zip(tsets, sinks, strict=True):
        tset.sink(sink)
    rows = [row for actor in Simulation(flow).finish()["actors"].values() for row in actor["instances"]]
    return *(sink.records for sink in sinks), sum((Counter(row["counters"]) for row in rows), Counter())


@EACH_STEP
@pytest.mark.parametrize("options", [{}, {"on_error": "fail"}])
def test_by_default_a_bad_record_fails_the_flow(step, options):
    with pytest.raises(ice.FlowError, match=r"'parse'.*ValueError") as raised:
        outcome(lambda texts: STEPS[step](texts, name="parse", **options)[:1])
    assert isinstance(raised.value.__cause__, ValueError)


@EACH_STEP
def test_skipped_records_are_counted_and_the_first_is_logged(step, caplog):
    def wire(texts):
        results, number = STEPS[step](texts, on_error="skip")
        return [results.map(number)]

    numbers, counters = outcome(wire)
    assert sorted(numbers) == GOOD and counters == {"skipped": 3}
    assert len(caplog.messages) == 1 and "'two'" in caplog.messages[0]


@EACH_STEP
@pytest.mark.parametrize("options", [{}, {"name": "parse", "instances": 2}], ids=["fused", "named"])
def test_through_faults_each_record_is_either_a_result_or_diverted_once_with_its_tag(step, options):
    def build():
        flow = ice.Flow("diverted")
        texts = flow.source(Listed(TEXTS, batch=2, pause=0.01), epoch=lambda t: TEXTS.index(t) // 4, instances=2)
        results, number = STEPS[step](texts, on_error="divert", **options)
        results.map(number).sink(Collect(), name="out")
        results.errors.sink(Collect(), name="errors")
        return flow

    results = simulate(build, seed=2 * list(STEPS).index(step) + bool(options))
    assert sorted(number for _, number in results["out"]) == GOOD
    errors = [(tag.epoch, text_in(bad["record"])) for tag, bad in results["errors"]]
    assert sorted(errors) == [(0, ""), (0, "two"), (2, "nine")]
    for _, bad in results["errors"]:
        assert bad["error"].startswith("ValueError: invalid literal") and options.get("name", "") in bad["step"]


def test_counts_are_exact_across_restarts():
    flow = ice.Flow("counted")
    flow.source(ListSource(TEXTS, batch=1, pause=1), name="read").map(int, on_error="divert").sink(ListSink())
    run = Simulation(flow)
    for _ in range(4):
        run.advance(1.5)
        run.restart()
    assert run.finish()["actors"]["read"]["instances"][0]["counters"] == {"diverted": 3}


def test_nothing_is_kept_of_a_flat_map_that_fails_halfway():
    results, _ = outcome(lambda texts: [texts.flat_map(halfway, on_error="skip")], ["x", "1"])
    assert results == [None, 1]


def test_a_key_keeps_its_state_over_a_bad_record():
    def add(total, text):
        return total + 1, (total + int(text) for _ in "x")

    results, _ = outcome(lambda texts: [texts.key_by(bool).stateful(add, 0, on_error="skip")], ["10", "x", "20"])
    assert results == [(True, 10), (True, 21)]


def test_a_policy_covers_only_its_own_step():
    with pytest.raises(ice.FlowError, match="ZeroDivisionError"):
        outcome(lambda texts: [texts.map(int, on_error="skip").map(lambda n: n / 0)])
    with pytest.raises(ice.FlowError, match="ValueError"):
        outcome(lambda texts: [texts.map(int).map(abs, on_error="skip")])


def test_a_step_after_a_merge_diverts_from_all_its_inputs():
    def wire(texts):
        return [texts.merge(texts.flow.source(ListSource(["x"]))).map(int, on_error="divert").errors]

    assert sorted(bad["record"] for bad in outcome(wire)[0]) == [*BAD, "x"]


@pytest.mark.parametrize("step", [step for step in STEPS if step not in ("with_time", "map_batch", "map_arrow")])
def test_the_records_that_remain_keep_their_event_times(step):
    def wire(texts):
        results, number = STEPS[step](texts.with_time(TEXTS.index), on_error="skip")
        return [results.map(lambda result: (0, number(result))).window(ice.Fixed(4)).gather().map(second)]

    assert outcome(wire)[0] == [[1, 3], [5, 6, 7, 8], [10]]


def test_a_time_that_is_none_is_a_bad_record_and_moves_no_watermark():
    def wire(times):
        timed = times.with_time(lambda time: time, lateness=0, on_error="divert")
        return timed, timed.errors, timed.late

    good, errors, late, _ = outcome(wire, [1, float("inf"), "9", None, 10**400, 2, 0])
    assert good == [1, 2] and late == [0]
    assert [bad["record"] for bad in errors] == [float("inf"), "9", None, 10**400]
    assert all(bad["error"].startswith(("an event time is Unix", "the event time")) for bad in errors)


def test_bad_records_can_leave_a_loop():
    def body(_, numbers):
        smaller = numbers.map(lambda n: n - n // n, on_error="divert")
        return smaller, smaller.errors

    errors, _ = outcome(lambda numbers: [numbers.iterate(body)], [2, 5])
    assert [bad["record"] for bad in errors] == [0, 0]


def test_a_record_that_cannot_be_sent_is_diverted_as_its_repr():
    errors, _ = outcome(lambda texts: [texts.map(lambda _: range(3)).map(int, on_error="divert").errors], ["x"])
    assert [bad["record"] for bad in errors] == ["range(0, 3)"]


def parsed(context, texts):
    numbers = []
    for text in texts:
        try:
            numbers.append(int(text))
        except ValueError as error:
            context.reject(text, error)
    return numbers


class ParsingSource(ListSource):
    def open(self, context, position):
        self.context = context
        super().open(context, position)

    def read(self):
        texts = super().read()
        return texts and parsed(self.context, texts)


class ParsingActor(ice.Actor):
    def on_recv(self, port, records, tag):
        self.send_by("out", parsed(self.context, records), tag)


class ParsingSink(ListSink):
    def open(self, context, position):
        self.context = context
        super().open(context, position)

    def write(self, records, tag):
        super().write(parsed(self.context, records), tag)


class BufferingSink(ParsingSink):
    """Learns only when it flushes which records are bad."""

    buffer = ()

    def write(self, records, tag):
        self.buffer = [*self.buffer, *records]

    def flush(self):
        super().write(self.buffer, None)
        self.buffer = []
        return super().flush()


@pytest.mark.parametrize("seed", range(3))
def test_a_source_commits_its_position_with_what_it_rejects(seed):
    def build():
        flow = ice.Flow("source")
        numbers = flow.source(ParsingSource(TEXTS, batch=1), on_error="divert")
        numbers.sink(Collect(), name="out")
        numbers.errors.map(operator.itemgetter("record")).sink(Collect(), name="errors")
        return flow

    assert {name: sorted(map(second, rows)) for name, rows in simulate(build, seed).items()} == {
        "out": GOOD,
        "errors": BAD,
    }


def test_only_a_step_that_fails_is_advised_to_skip(tmp_path):
    (tmp_path / "in.csv").write_text("id,total\n1,5\n2\n")
    short = ice.io.Csv(tmp_path / "in.csv").as_source()
    with pytest.raises(ice.FlowError, match='on_error="skip"'):
        outcome(lambda rows: [rows], short)
    (bad,), _ = outcome(lambda rows: [rows.errors], short, on_error="divert")
    assert bad["record"] == "2" and bad["error"].endswith('pass fill="" to complete short rows')


def test_an_actor_rejects_by_its_policy():
    numbers, errors, counters = outcome(lambda texts: [x := texts.apply(ParsingActor(), on_error="divert"), x.errors])
    assert numbers == GOOD and sorted(bad["record"] for bad in errors) == BAD and counters == {"diverted": 3}
    with pytest.raises(ice.FlowError, match="ValueError"):
        outcome(lambda texts: [texts.apply(ParsingActor())])


@pytest.mark.parametrize("kind", [ParsingSink, BufferingSink])
def test_a_sink_diverts_to_its_output_errors(kind):
    def wire(texts):
        texts.sink(sink, name="write", on_error="divert")
        return [texts.flow.output("write.errors")]

    sink = kind()
    errors, counters = outcome(wire)
    assert sink.records == GOOD and sorted(bad["record"] for bad in errors) == BAD and counters == {"diverted": 3}


def test_a_sink_diverts_what_it_rejects_in_its_last_flush():
    def wire(texts):
        texts.gather().flat_map(list).sink(BufferingSink(), name="write", on_error="divert")
        return [texts.flow.output("write.errors")]

    assert sorted(bad["record"] for bad in outcome(wire)[0]) == BAD


def test_an_exception_that_an_actor_does_not_reject_fails_the_flow():
    class Careless(ice.Actor):
        def on_recv(self, port, records, tag):
            self.send_by("out", map(int, records), tag)

    with pytest.raises(ice.FlowError, match="ValueError"):
        outcome(lambda texts: [texts.apply(Careless(), on_error="skip")])


@pytest.mark.parametrize(
    ("wire", "words"),
    [
        (lambda x: x.map(int, on_error="ignore"), "on_error.*skip"),
        (lambda x: x.map(int).errors, 'on_error="divert"'),
        (lambda x: x.map(int, on_error="skip").errors, 'on_error="divert"'),
        (lambda x: x.keyed_reduce(max, on_error="skip"), "cannot tell which is bad"),
        (lambda x: x.reduce(max, on_error="skip"), "cannot tell which is bad"),
        (lambda x: x.all_gather(on_error="skip"), "cannot tell which is bad"),
        (lambda x: x.keyed_gather(on_error="skip"), "cannot tell which is bad"),
        (lambda x: x.join(x, on_error="divert"), "cannot tell which is bad"),
        (lambda x: x.with_time(len).window(ice.Fixed(1)).reduce(max, on_error="skip"), "cannot tell which is bad"),
    ],
)
def test_a_policy_that_cannot_be_followed_is_refused(wire, words):
    with pytest.raises(ice.ConfigError, match=words):
        wire(ice.Flow("refused").source(ListSource()))
