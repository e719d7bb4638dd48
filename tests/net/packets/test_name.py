import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from ndn.encoding import Component, Name, get_tl_num_size, write_tl_num

from iceflow.model.errors import ConfigError, Malformed
from iceflow.net.packets import name as names
from iceflow.net.packets.tlv import elements, nni, read_nni, tlv, varnum
from iceflow.stream.protocol.names import app_prefix

seeded = settings(derandomize=True, deadline=None, database=None)
numbers = st.integers(0, 2**64 - 1) | st.sampled_from([252, 253, 255, 256, 2**16 - 1, 2**16, 2**32 - 1, 2**32])
components = st.builds(tlv, st.sampled_from([8, 32, 300, 65535]), st.binary(max_size=300))


@seeded
@given(numbers)
def test_numbers_are_encoded_as_python_ndn_encodes_them(n):
    theirs = bytearray(get_tl_num_size(n))
    write_tl_num(n, theirs)
    assert varnum(n) == theirs
    assert names.segment(n) == Component.from_segment(n)
    assert names.version(n) == Component.from_version(n)
    assert read_nni(nni(n)) == names.read_number(names.segment(n), names.SEGMENT) == n
    assert elements(tlv(n, b"x")) == [(n, b"x")]


@seeded
@given(st.lists(components, max_size=6))
def test_a_name_splits_into_the_components_that_python_ndn_finds(parts):
    name = b"".join(parts)
    assert names.split(name) == parts == [bytes(part) for part in Name.from_bytes(tlv(7, name))]


values = (
    st.binary(max_size=9) | st.text(".", max_size=5).map(str.encode) | st.text(".=%/:a", max_size=4).map(str.encode)
)


@seeded
@given(st.lists(st.builds(tlv, st.sampled_from([8, 32, 50, 54, 300]), values), max_size=5), numbers)
def test_a_name_survives_its_uri(parts, n):
    for name in (b"".join(parts), b"".join(parts) + names.version(n) + tlv(1, bytes(range(32)))):
        assert names.from_uri(names.to_uri(name)) == name


@pytest.mark.parametrize(
    ("uri", "words"),
    [
        ("ndn:/a/b", ["a", "b"]),
        ("NDN:/a/b/", ["a", "b"]),
        ("ndn://router.example/a/b", ["a", "b"]),
        ("ndn:///a", ["a"]),
        ("/ndn:/a", ["ndn:", "a"]),
        ("/8=a/%c3%A9/é", ["a", "é", "é"]),
        ("/a/...", ["a", ""]),
        ("/..../...../.a", [".", "..", ".a"]),
    ],
)
def test_uris_are_read_as_the_specification_says(uri, words):
    assert names.from_uri(uri) == app_prefix(uri) == b"".join(map(names.generic, words))


def test_an_empty_component_or_one_of_periods_is_written_with_three_more():
    name = names.generic("") + names.generic("..") + names.keyword("") + names.generic("a.")
    assert names.to_uri(name) == "/.../...../32=.../a."


@pytest.mark.parametrize(
    ("prefix", "stored"), [("word count", "/word%20count"), ("a/../b", "/a/../b"), ("/a/.../v=7/...", "/a//v=7//")]
)
def test_state_directories_keep_their_spelling_of_a_prefix(prefix, stored):
    assert names.stored_uri(app_prefix(prefix)) == stored


odd_values = st.binary(max_size=10) | st.text(".=%/a", max_size=5).map(str.encode)
odd_components = st.builds(tlv, st.sampled_from([8, 32, 50, 52, 54, 56, 58, 300]), odd_values)
digests = st.builds(tlv, st.sampled_from([1, 2]), st.binary(min_size=32, max_size=32))


@settings(seeded, max_examples=300)
@given(st.lists(odd_components | digests, max_size=4))
def test_the_stored_spelling_of_a_name_is_that_of_python_ndn(parts):
    assert names.stored_uri(b"".join(parts)) == Name.to_str(parts)


def test_a_prefix_of_the_bytes_is_a_prefix_of_whole_components():
    assert names.from_uri("/app/word/1").startswith(names.from_uri("/app/word"))
    assert not names.from_uri("/app/words").startswith(names.from_uri("/app/word"))


@pytest.mark.parametrize("text", ["", "01", "-1", "+1", " 1", "1_0", "١", "9" * 20])
def test_a_number_has_one_spelling(text):
    assert names.read_digits(names.digits(10)) == 10
    with pytest.raises(Malformed):
        names.read_digits(names.generic(text))


@pytest.mark.parametrize(
    "uri",
    [
        *("/a=b", "/0=a", "/08=a", "/65536=a", "/%zz", "/%4", "/\udcff"),
        *("/seg=x", "/seg=-1", "/seg=1_0", "/v=" + "9" * 20),
        *("/sha256digest=zz", "/sha256digest=00", "/params-sha256=" + "00" * 33, "/1=a", "/2=..."),
        *("/a/./b", "/a/../b", "/a//b", "/32="),
    ],
)
def test_a_bad_uri_is_the_users_error(uri):
    with pytest.raises(ConfigError, match="not an NDN name"):
        names.from_uri(uri)


@settings(seeded, max_examples=500)
@given(st.binary(max_size=40) | st.builds(tlv, st.integers(0, 70) | numbers, st.binary(max_size=40)))
def test_any_bytes_can_be_described_and_fail_only_as_malformed(name):
    assert isinstance(names.to_uri(name), str)
    try:
        parts = names.split(name)
    except Malformed:
        return
    assert b"".join(parts) == name
