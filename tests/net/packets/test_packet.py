from collections import Counter
from hashlib import sha256
from itertools import permutations
from random import Random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from ndn import encoding as ndn
from ndn.security import DigestSha256Signer, HmacSha256Signer

from iceflow.model.errors import Malformed
from iceflow.net.packets.name import from_uri, generic, segment, split
from iceflow.net.packets.packet import Data, Interest, make_data, make_interest, with_parameters
from iceflow.net.packets.tlv import elements, tlv
from tests.forwarder.damage import damaged

seeded = settings(derandomize=True, deadline=None, database=None)
names = st.lists(st.builds(tlv, st.sampled_from([8, 32, 50, 300]), st.binary(max_size=270)), min_size=1, max_size=5)
names = names.map(b"".join)
periods = st.integers(0, 2**40)
contents = st.binary(max_size=300) | st.integers(0, 8000).map(bytes)
interests = st.fixed_dictionaries(
    {
        "nonce": st.binary(min_size=4, max_size=4),
        "lifetime_ms": periods,
        "can_be_prefix": st.booleans(),
        "must_be_fresh": st.booleans(),
        "hint": st.none() | names,
    }
)


def their_interest(name, fields, parameters=None, hop_limit=None):
    param = ndn.InterestParam(
        can_be_prefix=fields["can_be_prefix"],
        must_be_fresh=fields["must_be_fresh"],
        nonce=int.from_bytes(fields["nonce"]),
        lifetime=fields["lifetime_ms"],
        hop_limit=hop_limit,
        forwarding_hint=[split(fields["hint"])] if fields["hint"] else [],
    )
    return bytes(ndn.make_interest(split(name), param, parameters))


@seeded
@given(names, interests, st.none() | contents)
def test_our_interests_are_python_ndns_byte_for_byte(name, fields, parameters):
    full, trailer = (name, b"") if parameters is None else with_parameters(name, parameters)
    assert make_interest(full, **fields, trailer=trailer) == their_interest(name, fields, parameters)


@seeded
@given(names, interests, st.none() | contents, st.none() | st.integers(0, 255))
def test_we_read_python_ndns_interests(name, fields, parameters, hop_limit):
    interest = Interest(their_interest(name, fields, parameters, hop_limit))
    hint = fields.pop("hint")
    assert {field: getattr(interest, field) for field in fields} == fields
    assert interest.name == (name if parameters is None else with_parameters(name, parameters)[0])
    assert (interest.hints, interest.parameters) == ((hint,) if hint else (), parameters)
    assert (interest.hop_limit_at and interest.wire[interest.hop_limit_at]) == hop_limit


@seeded
@given(names, contents, periods, st.none() | periods.map(segment), st.integers(0, 2000))
def test_python_ndn_reads_our_data(name, content, freshness, final, kind):
    wire = make_data(name, content, freshness_ms=freshness, final_block=final, content_type=kind)
    parts, meta, found, signature = ndn.parse_data(wire)
    assert (b"".join(parts), bytes(found)) == (name, content)
    assert (meta.freshness_period or 0, meta.final_block_id, meta.content_type or 0) == (freshness, final, kind)
    assert sha256(b"".join(signature.signature_covered_part)).digest() == signature.signature_value_buf


@seeded
@given(names, st.none() | contents, st.none() | periods, st.none() | periods.map(segment), st.none() | names)
def test_we_read_python_ndns_data(name, content, freshness, final, key):
    signer = DigestSha256Signer() if key is None else HmacSha256Signer(split(key), b"secret")
    meta = ndn.MetaInfo(content_type=2, freshness_period=freshness, final_block_id=final)
    wire = bytes(ndn.make_data(split(name), meta, content, signer))
    data, signature = Data(wire), ndn.parse_data(wire)[3]
    assert (data.name, data.content, data.content_type) == (name, content or b"", 2)
    assert (data.freshness_ms, data.final_block) == (freshness or 0, final)
    assert data.signer() == (signature.signature_info.signature_type, key)
    assert (data.signed, data.signature) == (b"".join(signature.signature_covered_part), signature.signature_value_buf)


@pytest.mark.parametrize("place", [1, 2, 3, 4, 5])
def test_an_unknown_element_is_skipped_unless_it_is_critical(place):
    parts = [tlv(*part) for part in elements(elements(make_data(generic("a"), b"text", freshness_ms=7))[0][1])]

    def with_element(kind):
        return tlv(6, b"".join([*parts[:place], tlv(kind, b"?"), *parts[place:]]))

    data = Data(with_element(200))
    assert (data.content, data.freshness_ms) == (b"text", 7)
    for critical in (201, 4):
        with pytest.raises(Malformed):
            Data(with_element(critical))


A = tlv(7, generic("a"))
INFO, VALUE = tlv(22, tlv(27, b"\0")), tlv(23, bytes(32))
PARAMETERS = tlv(36, b"parameters")
DIGEST = tlv(2, sha256(PARAMETERS).digest())


def parses(kind, *parts):
    try:
        kind(tlv(5 if kind is Interest else 6, b"".join(parts)))
    except Malformed:
        return False
    return True


@pytest.mark.parametrize(
    ("fields", "is_taken"),
    [
        (
            (tlv(33, b""), tlv(18, b""), tlv(30, A), tlv(10, b"1234"), tlv(12, b"\1")),
            lambda fields: parses(Interest, A, *fields),
        ),
        ((tlv(20, b""), tlv(21, b"text"), INFO, VALUE), lambda fields: parses(Data, A, *fields)),
        (
            (tlv(24, b"\0"), tlv(25, b"\1"), tlv(26, segment(0))),
            lambda fields: parses(Data, A, tlv(20, b"".join(fields)), INFO, VALUE),
        ),
        ((tlv(27, b"\3"), tlv(28, A)), lambda fields: parses(Data, A, tlv(22, b"".join(fields)), VALUE)),
    ],
    ids=["Interest", "Data", "MetaInfo", "SignatureInfo"],
)
def test_critical_fields_are_taken_once_each_and_in_order_with_unknown_ones_only_if_not_critical(fields, is_taken):
    assert [order for order in permutations(fields) if is_taken(order)] == [fields]
    for at in range(len(fields)):
        assert not is_taken((*fields[: at + 1], *fields[at:]))
    for at in range(len(fields) + 1):
        taken = [kind for kind in (4, 200, 201, 1000, 1001) if is_taken((*fields[:at], tlv(kind, b"?"), *fields[at:]))]
        assert taken == [200, 1000]


@pytest.mark.parametrize(
    "field",
    [tlv(33, b"x"), tlv(18, b"x"), tlv(10, b"123"), tlv(12, b"123"), tlv(34, b""), tlv(30, A + tlv(201, b""))],
)
def test_an_interest_with_a_field_of_the_wrong_form_is_refused(field):
    assert parses(Interest, A) and not parses(Interest, A, field)


def test_fields_that_are_not_critical_are_ignored_when_they_are_out_of_order():
    trailer = PARAMETERS + tlv(34, b"\5") + tlv(36, b"others")
    interest = Interest(tlv(5, tlv(7, tlv(2, sha256(trailer).digest())) + trailer))
    assert (interest.parameters, interest.hop_limit_at) == (b"parameters", None)


def test_parameters_must_match_the_one_digest_in_the_name():
    a = generic("a")
    assert parses(Interest, tlv(7, a + DIGEST), PARAMETERS)
    assert parses(Interest, tlv(7, a + DIGEST + segment(0)), tlv(200, b"not covered"), PARAMETERS)
    assert parses(Interest, tlv(7, generic(DIGEST)))
    assert not parses(Interest, tlv(7, a + DIGEST), tlv(36, b"others"))
    assert not parses(Interest, tlv(7, a + DIGEST), PARAMETERS, tlv(200, b"covered"))
    assert not parses(Interest, tlv(7, a + DIGEST + DIGEST), PARAMETERS)
    assert not parses(Interest, tlv(7, a + DIGEST))
    assert not parses(Interest, tlv(7, a), PARAMETERS)


@pytest.mark.parametrize(
    "component", [tlv(1, bytes(31)), tlv(2, bytes(33)), tlv(0, b""), tlv(65536, b""), b"\x08\x02a"]
)
def test_an_invalid_component_is_refused_in_every_name_of_a_packet(component):
    name = tlv(7, generic("a") + component)
    assert not parses(Interest, name)
    assert not parses(Interest, A, tlv(30, name))
    assert not parses(Data, name, INFO, VALUE)
    assert not parses(Data, A, tlv(22, tlv(27, b"\3") + tlv(28, name)), VALUE)


def test_the_signature_covers_everything_before_its_value():
    signed = A + INFO + tlv(200, b"?")
    assert Data(tlv(6, signed + VALUE + tlv(200, b"!"))).signed == signed


def test_a_missing_nonce_is_put_in_its_place():
    before, after = A + tlv(200, b"?") + tlv(33, b""), tlv(12, b"\1")
    assert Interest(tlv(5, before + after)).with_nonce(b"1234").wire == tlv(5, before + tlv(10, b"1234") + after)


def test_thousands_of_forwarding_hints_cost_no_more_than_a_few():
    wire = tlv(5, tlv(7, generic("a")) + tlv(30, tlv(7, generic("b")) * 1500))
    assert len(Interest(wire).hints) == 8


@pytest.mark.parametrize("kind", [Interest, Data])
def test_damaged_packets_fail_only_as_malformed(kind):
    name, trailer = with_parameters(from_uri("/app/a/v=1"), b"parameters")
    wire = make_interest(name, b"1234", can_be_prefix=True, hint=name, trailer=trailer)
    if kind is Data:
        meta = ndn.MetaInfo(freshness_period=5, final_block_id=segment(1))
        wire = bytes(ndn.make_data("/app/a", meta, b"text", HmacSha256Signer("/key", b"secret")))
    random, outcomes = Random(1), Counter()
    for _ in range(20_000):
        try:
            packet = kind(damaged(wire, random))
            if kind is Data:
                packet.signer()
            outcomes["parsed"] += 1
        except Malformed:
            outcomes["refused"] += 1
    assert min(outcomes["parsed"], outcomes["refused"]) > 1000
