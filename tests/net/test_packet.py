from collections import Counter
from hashlib import sha256
from random import Random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from ndn import encoding as ndn
from ndn.security import DigestSha256Signer, HmacSha256Signer

from iceflow.model.errors import Malformed
from iceflow.net.name import from_uri, generic, segment, split
from iceflow.net.packet import Data, Interest, make_data, make_interest, with_parameters
from iceflow.net.tlv import elements, tlv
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


@pytest.mark.parametrize("place", [1, 2, 3, 5])
def test_an_unknown_element_is_skipped_unless_it_is_critical(place):
    parts = [tlv(*part) for part in elements(elements(make_data(generic("a"), b"text", freshness_ms=7))[0][1])]

    def with_element(kind):
        return tlv(6, b"".join([*parts[:place], tlv(kind, b"?"), *parts[place:]]))

    data = Data(with_element(200))
    assert (data.content, data.freshness_ms) == (b"text", 7)
    for critical in (201, 4):
        with pytest.raises(Malformed):
            Data(with_element(critical))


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
