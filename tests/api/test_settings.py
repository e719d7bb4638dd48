"""Declaring and reading live settings, and changing them in a `Simulation`."""

import enum
from concurrent.futures import ThreadPoolExecutor
from datetime import date, timedelta
from decimal import Decimal
from pathlib import Path

import pytest

import iceflow as ice
from iceflow.config.target import load_target
from iceflow.monitor.http.disclosure import WITHHELD, without_details
from iceflow.testing import ListSink, ListSource, Simulation


class Mode(enum.Enum):
    FAST = "fast"
    EXACT = "exact"


class Reading:
    """A flow whose step turns each record into the value of its one setting."""

    def __init__(self, default, step=lambda setting: lambda _: setting.value, **options):
        self.flow, self.source, self.sink = ice.Flow("reading"), ListSource(endless=True), ListSink()
        self.setting = self.flow.setting("it", default)
        self.flow.source(self.source).map(step(self.setting), **options).sink(self.sink)

    def next(self, simulation):
        self.source.append(0)
        simulation.advance(2)
        return self.sink.records[-1]


@pytest.mark.parametrize(
    ("default", "given", "value", "shown"),
    [
        (1, "007", 7, 7),
        (1, 2**70, 2**70, str(2**70)),
        (1.5, 2, 2.0, 2.0),
        (1.5, "inf", float("inf"), "Infinity"),
        (True, "False", False, False),
        ("a", "007", "007", "007"),
        ("a", "", "", ""),
        (b"a", b"b", b"b", {"base64": "Yg=="}),
        (Path("a"), "b/c", Path("b/c"), "b/c"),
        (date(2030, 1, 1), date(2031, 2, 3), date(2031, 2, 3), "2031-02-03"),
        (Decimal(1), "0.10", Decimal("0.10"), "0.10"),
        (Mode.FAST, "exact", Mode.EXACT, "exact"),
        ([1], "2,3", [2, 3], [2, 3]),
        ([1], [], [], []),
        ((), ["a", "1"], ("a", "1"), ["a", "1"]),
    ],
)
def test_a_value_gets_the_type_of_the_default_and_outlasts_a_restart(default, given, value, shown):
    reading = Reading(default, lambda setting: lambda _: repr(setting.value))
    with Simulation(reading.flow) as simulation:
        assert reading.next(simulation) == repr(default)
        simulation.set("it", given)
        assert reading.next(simulation) == repr(value)
        simulation.restart()
        assert reading.next(simulation) == repr(value)
        assert simulation.report()["settings"] == {"it": shown}
        assert without_details(simulation.report())["settings"] == {"it": WITHHELD}


@pytest.mark.parametrize(
    ("default", "name", "given", "message"),
    [
        (True, "it", "no", "setting 'it': the value must be true or false, not 'no'"),
        ([1], "it", "1,x", "setting 'it': each item must be a whole number, not 'x'"),
        (["a"], "it", ["b,c"], "setting 'it' has the type list of str, which cannot hold this value"),
        ("a", "it", 5, "setting 'it' has the type str, which cannot hold this value"),
        (Mode.FAST, "it", "slow", "must be one of fast, exact"),
        (1, "its", 2, "the flow has no setting 'its'; did you mean 'it'?"),
    ],
)
def test_a_value_that_does_not_fit_is_refused_by_name(default, name, given, message):
    reading = Reading(default, lambda setting: lambda _: repr(setting.value))
    with Simulation(reading.flow) as simulation:
        with pytest.raises(ice.ConfigError) as refusal:
            simulation.set(name, given)
        assert message in str(refusal.value)
        assert reading.next(simulation) == repr(default)


def test_runs_of_one_flow_share_no_values_with_each_other_or_the_script():
    reading = Reading(1)
    with Simulation(reading.flow) as first:
        first.set("it", 2)
        assert (reading.next(first), reading.setting.value) == (2, 1)
        reading.source.end()
        with Simulation(reading.flow) as second:
            second.finish()
        assert reading.sink.records == [1]
        assert first.report()["settings"] == {"it": 2}


def on_a_thread(setting):
    def read(_):
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(lambda: setting.value).result()

    return read


def awaiting(setting):
    async def read(_):
        return setting.value

    return read


@pytest.mark.parametrize(("step", "options"), [(on_a_thread, {}), (awaiting, {}), (awaiting, {"concurrency": 4})])
def test_threads_and_coroutines_of_a_step_see_the_value(step, options):
    reading = Reading(1, step, **options)
    with Simulation(reading.flow) as simulation:
        simulation.set("it", 2)
        assert reading.next(simulation) == 2


def test_a_step_that_changes_a_list_does_not_change_the_setting():
    reading = Reading([1], lambda setting: lambda _: setting.value.pop())
    with Simulation(reading.flow) as simulation:
        assert [reading.next(simulation), reading.next(simulation)] == [1, 1]


@pytest.mark.parametrize(
    ("name", "default", "message"),
    [
        ("a=b", 1, "a setting's name has up to 64 letters"),
        ("limit", None, "the default of setting 'limit' gives it its type.*not NoneType"),
        ("limit", timedelta(1), "not timedelta"),
        ("limit", [1, "a"], "not int mixed with str"),
        ("taken", 1.0, "setting 'taken' is declared twice, with different defaults"),
    ],
)
def test_a_declaration_that_cannot_work_is_refused(name, default, message):
    flow = ice.Flow("job")
    assert flow.setting("taken", 1).value == flow.setting("taken", 1).default == 1
    with pytest.raises(ice.GraphError, match=message):
        flow.setting(name, default)


def test_a_forgotten_value_is_not_taken_for_true():
    with pytest.raises(TypeError, match=r"setting 'enabled' is neither true nor false; test its `\.value`"):
        bool(ice.Flow("job").setting("enabled", False))


def test_a_value_that_build_would_freeze_is_refused(tmp_path):
    (tmp_path / "frozen.py").write_text(
        "import iceflow as ice\n"
        "def build():\n"
        "    flow = ice.Flow('job')\n"
        "    flow.source(ice.io.Items(range(flow.setting('limit', 1).value)))\n"
        "    return flow\n"
    )
    with pytest.raises(ice.ConfigError, match="the value of setting 'limit' is read while the flow is built"):
        load_target(str(tmp_path / "frozen.py"), {})


def test_an_argument_in_a_config_is_a_setting_if_its_type_says_so(tmp_path):
    (tmp_path / "gate.py").write_text(
        "import iceflow as ice\n"
        "class Gate(ice.Actor):\n"
        "    def __init__(self, limit: ice.Setting[float]):\n"
        "        self.limit = limit\n"
        "    def on_recv(self, port, records, tag):\n"
        "        self.send_by('out', [n for n in records if n > self.limit.value], tag)\n"
    )

    def load(limit):
        (config := tmp_path / "gate.yaml").write_text(
            "actors:\n"
            "  read: {run: 'iceflow.io:Items', with: {iterable: [1, 2]}}\n"
            f"  gate: {{run: 'gate.py:Gate', from: read, with: {{limit: {limit}}}}}\n"
        )
        return load_target(str(config), {}).program

    program = load(1)
    assert (repr(program.settings), program.actors["gate"].limit.name) == ("{'gate.limit': 1.0}", "gate.limit")
    assert load(2).graph == program.graph
    with pytest.raises(ice.ConfigError, match=r"gate\.yaml:3: `limit` of 'gate' must be a number"):
        load("high")


def test_a_worker_program_is_refused_a_setting_by_name():
    with pytest.raises(ice.FlowError, match="a worker program cannot have the live setting 'limit'"):
        ice.program(lambda flow: flow.setting("limit", 1), name="job").run()
