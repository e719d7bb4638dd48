"""Everyday types arrive equal and with their types, and equal values group as one."""

import dataclasses
import enum
import ipaddress
import operator
import re
import subprocess
import sys
import threading
import typing
from collections import Counter, OrderedDict, defaultdict, deque, namedtuple
from concurrent.futures import ThreadPoolExecutor, wait
from datetime import UTC, date, datetime, time, timedelta, timezone
from decimal import Decimal
from fractions import Fraction
from functools import cached_property
from pathlib import Path, PurePosixPath, PureWindowsPath
from types import SimpleNamespace
from uuid import UUID
from zoneinfo import ZoneInfo

import msgpack
import numpy as np
import pandas as pd
import pydantic
import pytest

import iceflow as ice
from iceflow.codec.keys.equality import as_key
from iceflow.codec.keys.groups import key_group
from iceflow.codec.records import pack, unpack
from iceflow.codec.types.extensions import library
from iceflow.codec.types.record_classes import forget_classes
from iceflow.model.errors import RecordError
from iceflow.testing import ListSink, Simulation

BERLIN = ZoneInfo("Europe/Berlin")


class Colour(enum.Enum):
    RED = 1
    BLUE = 2


class Level(enum.IntEnum):
    LOW = 1


class Word(enum.StrEnum):
    YES = "yes"


class Access(enum.Flag):
    READ = 1
    WRITE = 2


class Bits(enum.IntFlag):
    ONE = 1


class Point(typing.NamedTuple):
    x: object
    y: object = 0


@dataclasses.dataclass(frozen=True, slots=True)
class Place:
    name: object
    note: str = dataclasses.field(default="", compare=False)


@dataclasses.dataclass
class Basket:
    items: list

    def __post_init__(self):
        self.items = [*self.items, "bag"]
        self.size = len(self.items)

    @cached_property
    def pattern(self):
        return re.compile("|".join(self.items))


class Order(pydantic.BaseModel, extra="allow"):
    price: Decimal = pydantic.Field(alias="Price")
    at: datetime | None = None
    link: pydantic.HttpUrl | None = None
    _seen: int = 0

    @pydantic.field_validator("price")
    @classmethod
    def add_tax(cls, price):
        return price * 2


class Sku(pydantic.BaseModel, frozen=True):
    code: object


class Tags(pydantic.RootModel[list[str]]):
    pass


class Name:
    """Equal whatever its case, which its encoded form does not show."""

    def __init__(self, text):
        self.text = text

    def __eq__(self, other):
        return isinstance(other, Name) and self.text.lower() == other.text.lower()

    def __hash__(self):
        return hash(self.text.lower())

    def __repr__(self):
        return f"Name({self.text})"


ice.register(Name, lambda name: name.text, Name)

VALUES = [
    *(date.min, time(1, 2, 3, 4), time(2, 30, fold=1, tzinfo=BERLIN), time(1, tzinfo=UTC), -timedelta(1, 2, 3)),
    *(Decimal("19.90"), Decimal("-0"), Decimal("1E+999999"), Fraction(-(2**70), 3), complex(1, -0.0), UUID(int=7)),
    *(Path("/a/b c"), PurePosixPath("."), PureWindowsPath("C:/a"), ipaddress.ip_network("10.0.0.0/8")),
    *(Colour.BLUE, Level.LOW, Word.YES, Access(0), Access.READ | Access.WRITE, Bits(9), ~Bits.ONE),
    *(Point(1, Point(Colour.RED)), Place("a", "b"), Basket(["tea"]), Name("Ada"), SimpleNamespace(a=(1,))),
    *(Order(Price=1, at="2024-01-01T00:00:00", link="https://a.example/b", gift=True), Sku(code=1), Tags(["a"])),
    *(OrderedDict(b=1, a=2), defaultdict(list, a=[1]), defaultdict(None), deque([1, (2,)], 5), deque()),
    *(
        pd.Timestamp("2024-10-27 00:30:00.000000001Z").tz_convert(BERLIN),
        pd.Timestamp("2024-10-27 01:30Z").tz_convert(BERLIN),
    ),
    *(pd.Timestamp(1, unit="s"), pd.Timestamp("2024-01-01 00:00+05:30"), pd.Timestamp(0, tz="UTC"), pd.Timedelta(1)),
    *(pd.Period("2024-02"), pd.Period("2024Q1", "Q-MAR"), pd.Interval(0, 1.5, "left")),
]


def results(tset):
    tset.sink(sink := ListSink())
    with Simulation(tset._flow) as run:
        run.finish()
    return sink.records


def items(records):
    return ice.Flow("types").source(ice.io.Items(records))


def described(value):
    return type(value), repr(value), value


@pytest.mark.parametrize("value", VALUES, ids=lambda value: type(value).__name__)
def test_a_value_arrives_equal_and_with_its_type(value):
    assert described(unpack(pack(value))) == described(value)


def test_values_that_equal_nothing_arrive_as_they_are():
    assert repr(unpack(pack(missing := [pd.NaT, pd.NA, Decimal("NaN"), Decimal("-sNaN1")]))) == repr(missing)


def test_state_of_every_type_outlasts_a_restart():
    flow, source = ice.Flow("types"), ice.testing.ListSource(endless=True)
    flow.source(source).stateful(lambda before, value: (value, [before]), instances=2).sink(sink := ListSink())
    with Simulation(flow) as run:
        source.append((Point(date.max, Colour.RED), VALUES))
        run.advance(1)
        run.restart()
        source.append(((date.max, Colour.RED), None))
        run.advance(1)
    assert list(map(described, sink.records[1][1])) == list(map(described, VALUES))


def test_an_instance_arrives_whole_without_being_made_again():
    basket, order = Basket(["tea"]), Order(Price=1)
    order._seen = 3
    assert basket.pattern
    basket, order = unpack(pack([basket, order]))
    assert vars(basket) == {"items": ["tea", "bag"], "size": 2}
    assert (order.price, order._seen, order.model_fields_set) == (2, 3, {"price"})


def test_a_defaultdict_keeps_a_factory_that_always_gives_the_same():
    nested, pairs = unpack(pack(unpack(pack([defaultdict(lambda: defaultdict(Counter)), defaultdict(lambda: [0, 0])]))))
    nested["a"]["b"]["c"] += 1
    pairs["a"][0] += 1
    assert (nested, nested["x"], pairs["b"]) == ({"a": {"b": {"c": 1}}, "x": {}}, {}, [0, 0])


def test_a_defaultdict_whose_factory_may_vary_is_refused_without_calling_it():
    numbers = iter(range(9))
    for factory in (numbers.__next__, lambda: next(numbers), lambda: datetime.now()):
        with pytest.raises(RecordError, match=r"dict\(\.\.\.\)"):
            pack(defaultdict(factory))
    assert next(numbers) == 0


NOON = datetime(2024, 2, 29, 12)
# The values of each row are equal, and differ from those of all other rows.
EQUAL_KEYS = [
    [1, 1.0, True, Decimal("1.00"), Fraction(1), complex(1), Level.LOW, Bits.ONE],
    [0, -0.0, Decimal("-0E+99999"), complex(-0.0, -0.0)],
    [0.5, Decimal("0.50"), Fraction(1, 2), complex(0.5)],
    [Decimal("0.1"), Fraction(1, 10)],
    [0.1, Decimal.from_float(0.1), Fraction(0.1)],
    [5e-324, Fraction(5e-324)],
    [Fraction(1, 2**2000)],
    [10**400, Decimal("1e400")],
    [float("inf"), Decimal("Infinity")],
    [1 + 2j, np.complex64(1 + 2j)],
    ["yes", Word.YES, np.str_("yes")],
    [Colour.RED],
    ["RED"],
    [Colour.BLUE],
    [Access.READ],
    [Access.READ | Access.WRITE, ~Access(0)],
    [(2, 3), Point(2, 3), namedtuple("Other", "a b")(2.0, Decimal(3))],
    [NOON, pd.Timestamp(NOON), pd.Timestamp(NOON).as_unit("ns"), np.datetime64(NOON), np.datetime64(NOON, "h")],
    [pd.Timestamp(NOON) + pd.Timedelta(1)],
    [NOON.replace(tzinfo=UTC), NOON.replace(hour=13, tzinfo=BERLIN), pd.Timestamp("2024-02-29 07:00-05:00")],
    [
        datetime.min.replace(tzinfo=timezone(timedelta(hours=2))),
        datetime(1, 1, 1, 1, tzinfo=timezone(timedelta(hours=3))),
    ],
    [NOON.date()],
    [NOON.replace(hour=0)],
    [NOON.isoformat()],
    [time(12)],
    [time(12, tzinfo=UTC), time(13, tzinfo=timezone(timedelta(hours=1)))],
    [timedelta(hours=1), pd.Timedelta("60min"), np.timedelta64(3600, "s")],
    [pd.Period("2024-02")],
    [pd.Interval(0, 1), pd.Interval(0.0, 1.0)],
    [UUID(int=1), UUID(hex="0" * 31 + "1")],
    [UUID(int=1).bytes],
    [Path("a/b"), PurePosixPath("a//b/")],
    [PureWindowsPath("a/b"), PureWindowsPath("A\\B")],
    [ipaddress.ip_address("::1"), ipaddress.ip_address("0::1")],
    [ipaddress.ip_interface("10.0.0.0/8")],
    [ipaddress.ip_network("10.0.0.0/8")],
    [frozenset({1, "a", Name("x")}), frozenset({Name("X"), "a", 1.0})],
    [Place(1, "here"), Place(Decimal(1), "there")],
    [Sku(code=1), Sku(code=1.0)],
    [Name("Ada"), Name("ADA")],
    [Name("Bob")],
]
EQUAL_RECORDS = [
    [float("nan"), Decimal("NaN"), np.float32("nan")],
    [pd.NaT, np.datetime64("NaT", "s")],
    [datetime(2024, 10, 27, 2, 30, tzinfo=BERLIN), datetime(2024, 10, 27, 0, 30, tzinfo=UTC)],
    [datetime(2024, 10, 27, 2, 30, tzinfo=BERLIN, fold=1), pd.Timestamp("2024-10-27 01:30Z")],
    [{"a": 1, "b": {date.min, 2}}, defaultdict(int, b={Decimal(2), date.min}, a=Level.LOW)],
    [OrderedDict(a=1, b=2), {"b": 2, "a": 1}],
    [OrderedDict(b=2, a=1)],
    [deque([1]), deque([1.0], 3)],
    [[1], [np.int8(1)]],
    [np.array([0.0, np.nan]), np.array([-0.0, -np.nan])],
    [Order(Price=1), Order(Price="1.0", at=None)],
    [Order(Price=1, gift=True)],
    [Basket([]), Basket([])],
    [pd.DataFrame({"a": [1]}), pd.DataFrame({"a": [1]}, index=[0])],
    [pd.DataFrame({"a": [2]})],
]


def test_equal_keys_are_reduced_together_and_others_apart():
    pairs = [(key, [row]) for row, keys in enumerate(EQUAL_KEYS) for key in keys]
    assert [len({key_group(key) for key in keys}) for keys in EQUAL_KEYS] == [1] * len(EQUAL_KEYS)
    found = sorted(rows for _, rows in results(items(pairs).keyed_reduce(operator.add, instances=3)))
    assert found == [[row] * len(keys) for row, keys in enumerate(EQUAL_KEYS)]


def spelling(record):
    """It tells equal records of different types apart. A set's characters are sorted, as it has no fixed order."""
    text = repr(record)
    return "".join(sorted(text)) if "{" in text else text


def test_distinct_gives_the_first_of_each_set_of_equal_records():
    rows = EQUAL_KEYS + EQUAL_RECORDS
    assert [len({as_key(record) for record in row}) for row in rows] == [1] * len(rows)
    found = results(items([record for row in rows for record in row]).distinct(instances=3))
    assert sorted(map(spelling, found)) == sorted(spelling(row[0]) for row in rows)


def test_both_passes_through_a_repeated_hour_are_one_key_as_in_a_dict():
    first = datetime(2024, 10, 27, 2, 30, tzinfo=BERLIN)
    assert first == first.replace(fold=1) and key_group(first) == key_group(first.replace(fold=1))


def test_the_key_groups_that_stored_state_depends_on_do_not_change():
    groups = [key_group(keys[0]) for keys in EQUAL_KEYS]
    assert bytes(groups).hex() == "44fca0e6fc4432f4e5117a582b86d3829b5a75674ecfdda2dda4451b3e18c3c8da4443914c55550000"


@pytest.mark.parametrize(
    ("key", "words"),
    [
        (Basket([]), r"changed in place.*frozen=True"),
        (Order(Price=1), r"changed in place.*frozen=True"),
        (deque(), "changed in place"),
        (Place([]), "type list"),
        (Decimal("NaN"), "equals nothing"),
        (pd.NaT, "equals nothing"),
        (np.datetime64("NaT", "s"), "equals nothing"),
        (Decimal("1e999999999"), "limit of 10000 digits"),
        (dataclasses.make_dataclass("Token", ["a"], frozen=True, eq=False)(1), "not equal its own copy"),
    ],
)
def test_what_cannot_be_a_key_is_refused_with_the_cause(key, words):
    with pytest.raises(RecordError, match=words):
        key_group(key)


def test_the_mark_leaves_enums_named_tuples_and_models_as_they_were():
    light = ice.record(enum.Enum("Light", "RED GREEN"))
    pair = ice.record(name="pair")(namedtuple("Pair", "a b"))
    model = ice.record(pydantic.create_model("Model", count=(int, ...)))
    values = [light.RED, light.GREEN, pair(1, 2), model(count="3")]
    assert light.RED != light.GREEN and values[3].count == 3 and not dataclasses.is_dataclass(model)
    assert list(map(described, unpack(pack(values)))) == list(map(described, values))


@pytest.mark.parametrize("cls", [type("Stack", (list,), {}), type("Box", (), {"__init__": lambda self: None})])
def test_the_mark_is_refused_where_it_would_lose_the_contents(cls):
    with pytest.raises(RecordError, match=r"ice\.register"):
        ice.record(cls)


def test_classes_of_one_name_in_two_packages_stay_apart():
    values = [enum.Enum("Status", "NEW", module=f"{package}.models").NEW for package in ("orders", "users")]
    assert unpack(pack(values)) == values and as_key(values[0]) != as_key(values[1])


def test_a_class_that_was_defined_again_is_refused_in_favour_of_the_new_one():
    old = enum.Enum("Twice", "A")
    assert unpack(pack(old.A)) is old.A
    new = enum.Enum("Twice", "A")
    forget_classes()
    assert unpack(pack(new.A)) is new.A
    with pytest.raises(RecordError, match="defined again"):
        pack(old.A)


def test_stored_members_keep_their_meaning_when_an_enum_is_reordered():
    stored = pack([enum.Enum("Size", "S M").M, enum.Flag("Mode", "R W X")(3)])
    size, mode = enum.Enum("Size", "M S"), enum.Flag("Mode", "X W R")
    forget_classes()
    assert unpack(stored) == [size.M, mode.R | mode.W]


def test_a_name_from_the_network_imports_nothing_and_finds_no_ordinary_class():
    for signature in ("tabnanny.NannyNag()", "subprocess.Popen(args)", f"{__name__}.Colour(registered value)"):
        with pytest.raises(RecordError, match="this process"):
            unpack(msgpack.packb([msgpack.ExtType(7, b""), signature, 1]))
    assert "tabnanny" not in sys.modules


def test_failures_of_registered_functions_name_the_class():
    odd = type("Odd", (), {})
    ice.register(odd, lambda value: next(iter(())), odd, name="odd")
    with pytest.raises(RecordError, match=r"encode function.*odd raised StopIteration"):
        pack(odd())
    ice.register(odd, lambda value: 1, odd, name="odd")
    with pytest.raises(RecordError, match=r"decode function.*odd raised TypeError"):
        unpack(pack(odd()))


def test_the_standard_types_need_no_large_library():
    code = (
        "import datetime, sys; from iceflow.codec import records; from iceflow.codec.keys import equality\n"
        "equality.as_key(records.unpack(records.pack([datetime.date.min, 1j])))\n"
        "print({'numpy', 'pandas', 'polars', 'pydantic', 'decimal', 'uuid'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


SCRIPT = """
import dataclasses, enum, re, sys, typing
import pydantic
import iceflow as ice

if sys.argv[1] == "new interpreters":
    import polars
    polars.DataFrame({"a": range(99)}).sort("a")  # starts threads that a fork would lack

class Colour(enum.Enum):
    RED = 1

@ice.record(name="marked")
class Marked:
    number: int

class Order(pydantic.BaseModel):
    class Line(typing.NamedTuple):
        item: str

    line: Line

ice.register(re.Pattern, lambda pattern: pattern.pattern, re.compile)

def main():
    @dataclasses.dataclass(frozen=True)
    class Local:
        colour: Colour

    def make(number):
        if sys.argv[1] == "new interpreters":
            polars.Series([number]).sum()
        return Local(Colour.RED), (Marked(number), Order(line=Order.Line("tea")), re.compile("a+"))

    pairs = ice.Flow("script").source(ice.io.Items([1])).map(make).keyed_gather(instances=2).collect(workers=2)
    print(pairs == [(make(1)[0], [make(1)[1]])])

main()
"""


@pytest.mark.parametrize("workers", ["forks", "new interpreters"])
def test_a_scripts_classes_pass_between_its_workers_and_back(tmp_path, workers):
    (tmp_path / "script.py").write_text(SCRIPT)
    done = subprocess.run([sys.executable, "script.py", workers], cwd=tmp_path, capture_output=True, text=True)
    assert done.stdout == "True\n", done.stderr


def test_a_library_that_another_thread_is_importing_is_not_used_until_it_is_complete(tmp_path, monkeypatch):
    gate = SimpleNamespace(began=threading.Event(), may_end=threading.Event())
    (tmp_path / "slow_library.py").write_text("import gate\ngate.began.set()\ngate.may_end.wait()\ncomplete = True\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(sys.modules, "gate", gate)
    with ThreadPoolExecutor(2) as threads:
        threads.submit(library, "slow_library", "it")
        gate.began.wait()
        second = threads.submit(lambda: library("slow_library", "it").complete)
        wait([second], timeout=0.1)
        gate.may_end.set()
    del sys.modules["slow_library"]
    assert second.result()
