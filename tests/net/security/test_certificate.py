import os
import shutil
import subprocess
from random import Random

import pytest
from cryptography.hazmat.primitives.asymmetric import ec
from ndn.app_support.security_v2 import parse_certificate
from ndn.encoding import parse_data
from ndn.security.validator.known_key_validator import verify_ecdsa

from iceflow.model.errors import Malformed
from iceflow.net.packets.name import from_uri, split, to_uri
from iceflow.net.packets.packet import SHA256_WITH_ECDSA, make_data, signature_info
from iceflow.net.packets.tlv import tlv
from iceflow.net.security.certificate import Certificate, make_certificate
from iceflow.net.security.keys import Anchor

NOW = 1_800_000_000  # 2027-01-15 08:00:00 UTC
ANCHOR = Anchor.create(from_uri("/org/app"), NOW, random=Random(1))
KEYS = ANCHOR.issue("a", admin=True, valid_for=86_400, now=NOW)


def test_certificates_have_the_documented_names():
    for certificate, identity, issuer in ((ANCHOR.own, "/org/app", "self"), (KEYS.own, "/org/app/node/a", "admin")):
        parts = split(certificate.name)
        assert b"".join(parts[:-3]) == from_uri(f"{identity}/KEY")
        assert b"".join(parts[-2:]) == from_uri(f"/{issuer}/v={NOW * 1000}")
        assert certificate.issuer == ANCHOR.own.name


def test_python_ndn_reads_a_certificate_and_verifies_its_signature():
    from Cryptodome.PublicKey import ECC

    parsed = parse_certificate(KEYS.certificate)
    assert b"".join(parsed.name) == KEYS.own.name
    assert parsed.meta_info.content_type == 2
    assert bytes(parsed.signature_info.validity_period.not_before) == b"20270115T070000"
    assert bytes(parsed.signature_info.validity_period.not_after) == b"20270116T080000"
    anchor_key = ECC.import_key(bytes(parse_certificate(ANCHOR.own.wire).content))
    assert verify_ecdsa(anchor_key, parse_data(KEYS.certificate)[3])


@pytest.mark.skipif(not shutil.which("ndnsec"), reason="ndn-cxx's ndnsec is not on PATH")
def test_ndnsec_reads_the_certificate_files(tmp_path):
    KEYS.save(tmp_path / "a")
    env = {name: value for name, value in os.environ.items() if not name.startswith("NDN_")} | {"HOME": str(tmp_path)}
    for file, certificate in (("node.cert", KEYS.own), ("anchor.cert", ANCHOR.own)):
        dump = subprocess.check_output(["ndnsec", "cert-dump", "-p", "-f", tmp_path / "a" / file], env=env, text=True)
        assert to_uri(certificate.name) in dump
        assert "256-bit EC" in dump
        assert "2027-01-15T07:00:00" in dump


def test_both_ends_of_the_validity_period_are_inside_it():
    assert KEYS.own.lapse(NOW - 3600) is KEYS.own.lapse(NOW + 86_400) is None
    assert KEYS.own.lapse(NOW - 3601) == "is not valid until 2027-01-15 07:00:00 UTC"
    assert KEYS.own.lapse(NOW + 86_401) == "expired on 2027-01-16 08:00:00 UTC"


def test_no_damage_to_one_byte_leaves_a_certificate_that_verifies():
    wire = KEYS.certificate
    assert ANCHOR.own.signed(Certificate(wire).data)
    for at in range(len(wire)):
        for damaged in (wire[:at], *(wire[:at] + bytes([wire[at] ^ bits]) + wire[at + 1 :] for bits in (1, 16, 255))):
            try:
                parsed = Certificate(damaged)
            except Malformed:
                continue
            assert not ANCHOR.own.signed(parsed.data)


def test_ordinary_data_and_keys_of_other_curves_are_not_certificates():
    with pytest.raises(Malformed, match="not a certificate"):
        Certificate(make_data(KEYS.own.name, b"text"))
    secret = ec.derive_private_key(5, ec.SECP384R1())
    with pytest.raises(Malformed, match="P-256"):
        make_certificate(KEYS.own.name, secret.public_key(), NOW, NOW + 1, ANCHOR.own.name, secret)


PERIOD = tlv(254, b"20270101T000000") + tlv(255, b"20280101T000000")


def certificate_with(extra, freshness_ms=1000):
    info = signature_info(SHA256_WITH_ECDSA, ANCHOR.own.name, extra)
    key = KEYS.own.data.content
    return Certificate(make_data(KEYS.own.name, key, freshness_ms=freshness_ms, content_type=2, info=info))


def test_extensions_that_are_not_critical_are_ignored():
    signature_time, description = tlv(40, b"\1"), tlv(258, tlv(512, tlv(513, b"owner") + tlv(514, b"us")))
    assert certificate_with(signature_time + tlv(253, PERIOD) + description).lapse(NOW) is None


@pytest.mark.parametrize(
    "extra",
    [
        tlv(253, PERIOD) + tlv(257, b"critical"),
        tlv(253, PERIOD + tlv(257, b"critical")),
        tlv(253, PERIOD) * 2,
        tlv(253, PERIOD + tlv(255, b"20990101T000000")),
    ],
)
def test_a_critical_element_that_is_unknown_or_repeated_spoils_a_certificate(extra):
    with pytest.raises(Malformed, match="critical"):
        certificate_with(extra)


def test_a_certificate_needs_a_freshness_period():
    with pytest.raises(Malformed, match="FreshnessPeriod"):
        certificate_with(tlv(253, PERIOD), freshness_ms=0)
