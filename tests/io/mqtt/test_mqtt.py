"""The MQTT source and sink, driven by hand against a real broker."""

import contextlib
import datetime
import decimal
import json
import socket
import ssl
import subprocess
import sys
import threading
from collections import Counter
from dataclasses import dataclass, field
from itertools import product
from pathlib import Path

import numpy as np
import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from paho.mqtt.client import topic_matches_sub
from paho.mqtt.packettypes import PacketTypes
from paho.mqtt.properties import Properties

from iceflow.io import Mqtt
from iceflow.io.mqtt import backlog as mqtt_backlog
from iceflow.io.mqtt import subscriber as mqtt_subscriber
from iceflow.io.mqtt.topics import may_match, without_overlaps
from iceflow.model.errors import ConfigError, InputError
from tests.io.harness import TAG, open_sink, open_source
from tests.support.mosquitto import HOST, Mosquitto, Relay, find
from tests.support.runs import PATIENCE, wait_until

SECRET = "s3cr:t/@word"


@dataclass
class Context:
    name: str = "step"
    instance: int = 1
    started_at: float = 1.0
    durable: bool = False
    counters: Counter = field(default_factory=Counter)
    resumed: bool = False
    scratch_directory: Path | None = None
    rejected: list = field(default_factory=list)
    problems: dict = field(default_factory=dict)

    def report_problem(self, kind, message):
        self.problems[kind] = message

    def clear_problem(self, kind):
        self.problems.pop(kind, None)

    def count_loss(self, kind, step, cause, records=1):
        self.counters[kind] += records

    def count(self, counter, amount=1):
        self.counters[counter] += amount

    def reject(self, record, error):
        self.rejected.append((record, str(error)))


@pytest.fixture
def broker(tmp_path):
    with Mosquitto(tmp_path) as broker:
        yield broker


def reading(mqtt, context=None, position=None):
    return contextlib.closing(open_source(mqtt, context or Context(), position))


def writing(mqtt, context=None):
    return contextlib.closing(open_sink(mqtt, context or Context()))


@contextlib.contextmanager
def subscribed(broker, url=None, context=None, **options):
    with reading(Mqtt(url or broker.url, "in/#", **options), context) as source:
        wait_until(lambda: broker.has_subscriber("in/#"))
        yield source


def payloads(source, until, *, commit=True):
    """Reads up to and including the payload `until`."""
    found = []

    def arrived():
        found.extend(payload for _, payload in source.read())
        if commit:
            source.acknowledge()
        return until in found

    wait_until(arrived, lambda: found[-5:])
    return found


def numbers(start, stop):
    return [str(n) for n in range(start, stop)]


def refusal(source):
    with pytest.raises(ConfigError) as caught:
        wait_until(source.read)
    return str(caught.value)


@pytest.mark.parametrize(
    ("format", "values", "sent"),
    [
        ("text", ["grüß", "", 21.5], ["grüß".encode(), b"", b"21.5"]),
        ("json", [{"a": [1, None]}, "é"], [b'{"a":[1,null]}', '"é"'.encode()]),
        ("bytes", [b"\xff\0", bytes(300_000)], [b"\xff\0", bytes(300_000)]),
    ],
    ids=["text", "json", "bytes"],
)
def test_payloads_go_out_and_come_in_as_their_format_says(broker, format, values, sent):
    mqtt = Mqtt(broker.url, "in/ü", format=format)
    with subscribed(broker, format=format) as source, broker.listening("in/+") as heard, writing(mqtt) as sink:
        sink.write(values, TAG)
        sink.flush()
        expected = list(map(str, values)) if format == "text" else values
        assert payloads(source, expected[-1]) == expected
        wait_until(lambda: len(heard) == len(sent))
    assert heard == [("in/ü", payload) for payload in sent]


@pytest.mark.parametrize("qos", [0, 1])
def test_pairs_go_to_their_topics_and_a_source_takes_several_filters(broker, qos):
    with reading(Mqtt(broker.url, ["a/+", "b"], qos=qos)) as source, writing(Mqtt(broker.url, qos=qos)) as sink:
        wait_until(lambda: broker.has_subscriber("b"))
        sink.write([("a/1", "x"), ("c", "y"), ("b", "z")], TAG)
        sink.flush()
        records = []
        wait_until(lambda: records.extend(source.read()) or len(records) > 1)
    assert records == [("a/1", "x"), ("b", "z")]


@pytest.mark.parametrize("old", [False, True], ids=["5", "3.1.1"])
def test_a_restart_gets_what_was_not_committed_and_what_came_meanwhile(broker, old):
    with Relay(broker, old=old) as relay:
        with subscribed(broker, relay.url) as source:
            broker.publish("in/a", numbers(0, 5))
            payloads(source, "4")
            broker.publish("in/a", numbers(5, 10))
            payloads(source, "9", commit=False)
        broker.publish("in/a", numbers(10, 15))
        with reading(Mqtt(relay.url, "in/#"), position=True) as source:
            assert payloads(source, "14") == numbers(5, 15)


def test_another_run_has_a_session_of_its_own(broker):
    with subscribed(broker):
        pass
    broker.publish("in/a", ["for the first run"])
    with reading(Mqtt(broker.url, "in/#"), Context(started_at=2.0)) as source:
        wait_until(lambda: broker.log.count(" in/#\n") == 2)
        broker.publish("in/a", ["new"])
        assert payloads(source, "new") == ["new"]


@pytest.mark.parametrize("old", [False, True], ids=["5", "3.1.1"])
def test_a_broken_connection_repeats_neither_uncommitted_nor_retained_messages(broker, old):
    broker.publish("in/a", ["retained"], retain=True)
    with Relay(broker, old=old) as relay, subscribed(broker, relay.url) as source:
        broker.publish("in/a", ["same"] * 9 + ["last"])
        assert len(payloads(source, "last", commit=False)) == 11
        relay.cut()
        source.acknowledge()
        broker.publish("in/a", ["same"] * 30 + ["end"])
        assert payloads(source, "end") == ["same"] * 30 + ["end"]


def test_a_commit_never_acknowledges_the_packet_ids_of_a_forgotten_session(broker):
    context = Context()
    with subscribed(broker, context=context) as source:
        broker.publish("in/a", numbers(0, 5))
        payloads(source, "4", commit=False)
        broker.kill()
        broker.start()
        wait_until(lambda: broker.has_subscriber("in/#"))
        broker.publish("in/a", numbers(5, 10))  # with the same ids
        source.acknowledge()
        assert payloads(source, "9", commit=False) == numbers(5, 10)
    assert context.counters == {"lost_sessions": 1}
    assert "has forgotten the session" in context.problems["dropped"]
    with reading(Mqtt(broker.url, "in/#"), position=True) as source:
        broker.publish("in/a", ["end"])
        assert payloads(source, "end") == [*numbers(5, 10), "end"]


def test_a_brokers_small_in_flight_limit_does_not_limit_a_commit(tmp_path):
    with Mosquitto(tmp_path, max_inflight_messages=1) as broker, subscribed(broker) as source:
        broker.publish("in/a", numbers(0, 500))
        assert payloads(source, "499", commit=False) == numbers(0, 500)


@pytest.mark.parametrize("qos", [0, 1])
def test_a_default_broker_loses_nothing_of_a_burst_that_the_flow_takes_only_afterwards(tmp_path, qos):
    sent, context = [f"{n:0300}" for n in range(20_000)], Context(scratch_directory=tmp_path / "instance")
    with Mosquitto.with_defaults(tmp_path) as broker, subscribed(broker, context=context) as source:
        with writing(Mqtt(broker.url, "in/a", qos=qos)) as sink:
            sink.write(sent, TAG)
            sink.flush()
        assert len(first := source.read()) < 5000  # the flow is given a megabyte or so at a time
        assert [payload for _, payload in first] + payloads(source, sent[-1]) == sent
    assert context.problems == {} and context.counters == {}


def test_a_source_with_a_full_backlog_says_so_and_leaves_messages_with_the_broker(broker, monkeypatch):
    monkeypatch.setattr(mqtt_backlog, "TOTAL_BYTES", 12 * 2**20)
    monkeypatch.setattr(mqtt_backlog, "_FILE_BYTES", 3 * 2**20)
    with subscribed(broker, context=(context := Context()), format="bytes") as source:
        sent = [bytes([n]) * 2**19 for n in range(48)]
        broker.publish("in/a", sent)
        assert "max_queued_messages" in wait_until(lambda: context.problems.get("overflowed"))
        assert payloads(source, sent[-1]) == sent


def test_a_source_says_when_the_broker_may_send_it_no_more(broker, monkeypatch):
    monkeypatch.setattr(mqtt_subscriber, "IN_FLIGHT", 10)
    with subscribed(broker, context=(context := Context())) as source:
        broker.publish("in/a", numbers(0, 9))
        assert payloads(source, "8", commit=False) == numbers(0, 9) and context.problems == {}
        broker.publish("in/a", numbers(9, 20))
        wait_until(lambda: "overflowed" in context.problems)
        assert payloads(source, "19") == numbers(9, 20)


def test_what_a_source_at_qos_0_has_no_room_for_is_counted(broker, monkeypatch):
    monkeypatch.setattr(mqtt_backlog, "TOTAL_BYTES", 1)
    context, got = Context(), []
    with subscribed(broker, context=context, qos=0) as source:
        broker.publish("in/a", numbers(0, 900))
        wait_until(lambda: got.extend(source.read()) or len(got) + context.counters["dropped"] == 900)
    assert 0 < len(got) < 900


@pytest.mark.parametrize(("subscribed_at", "published_at"), [(0, 1), (1, 0), (1, 1)])
def test_a_broken_connection_is_reported_as_a_loss_only_at_qos_0(broker, subscribed_at, published_at):
    with Relay(broker) as relay, subscribed(broker, relay.url, context := Context(), qos=subscribed_at) as source:
        broker.publish("in/a", ["before"], qos=published_at)
        payloads(source, "before")
        relay.cut()
        wait_until(lambda: broker.log.count(" in/#\n") == 2)
    assert list(context.problems) == ([] if subscribed_at == published_at else ["dropped"])


def test_a_sink_at_qos_0_reports_a_broken_connection_as_a_loss(broker):
    with Relay(broker) as relay, writing(Mqtt(relay.url, "out", qos=0), context := Context()) as sink:
        sink.write(["x"], TAG)
        sink.flush()
        relay.cut()
        assert "QoS 0" in context.problems["dropped"]


def test_properties_that_the_client_library_dislikes_do_not_hold_a_message_up(broker):
    properties = Properties(PacketTypes.PUBLISH)
    properties.UserProperty, properties.ContentType = [("\ufeffname", "a\ufeff" * 100)], "\ufefftext/plain"
    properties.MessageExpiryInterval, properties.PayloadFormatIndicator = 600, 1
    properties.ResponseTopic, properties.CorrelationData = "back\ufeff", b"\x0b\x01"
    with reading(Mqtt(broker.url, ["in/+", "in/#"])) as source:
        wait_until(lambda: broker.has_subscriber("in/#"))
        broker.publish("in/\ufeff", ["odd", "end"], properties=properties)
        assert payloads(source, "end") == ["odd", "end"]


@pytest.mark.parametrize("old", [False, True], ids=["5", "3.1.1"])
def test_overlapping_filters_give_each_message_once(tmp_path, old):
    filters = ["a/+/c", "a/b/+", "a/b/c", "a/b/c", "end"]
    with Mosquitto(tmp_path, allow_duplicate_messages="true") as broker, Relay(broker, old=old) as relay:
        broker.publish("a/b/c", ["retained"], retain=True)
        with reading(Mqtt(relay.url, filters)) as source:
            wait_until(lambda: broker.has_subscriber("end"))
            for topic in ("a/b/c", "a/x/c", "a/b/x", "a/x/x", "a/b/c"):
                broker.publish(topic, [topic] * 2)
            broker.publish("end", ["end"])
            twice = [topic for topic in ("a/b/c", "a/x/c", "a/b/x", "a/b/c") for _ in range(2)]
            assert payloads(source, "end") == ["retained", *twice, "end"]


def test_merged_filters_match_each_wanted_topic_exactly_once():
    filters = ["#", "a", "a/#", "a/+", "+/b", "+/+", "a/b/#", "+/b/a", "b/#", "+", "$SYS/#"]
    topics = ["/".join(levels) for size in (1, 2, 3) for levels in product("ab", repeat=size)] + ["$SYS/b"]
    for chosen, topic in product(product(filters, repeat=3), topics):
        matches = sum(topic_matches_sub(pattern, topic) for pattern in without_overlaps(chosen))
        assert any(topic_matches_sub(pattern, topic) for pattern in chosen) <= matches <= 1
    for pattern, topic in product(filters[:-1], topics):
        assert may_match(pattern, topic) == topic_matches_sub(pattern, topic)


def test_a_session_that_another_run_left_gives_only_the_topics_of_this_one(broker):
    with subscribed(broker, client_id="site"):
        pass
    with reading(Mqtt(broker.url, "in/a", client_id="site")) as source:
        wait_until(lambda: broker.has_subscriber("in/a"))
        broker.publish("in/b", ["unwanted"])
        broker.publish("in/a", ["wanted", "end"])
        assert payloads(source, "end") == ["wanted", "end"]


@pytest.mark.parametrize("old", [False, True], ids=["5", "3.1.1"])
@pytest.mark.parametrize(
    ("retained", "expected"),
    [("skip", [("in/a", "new")]), ("mark", [("in/a", "old", True), ("in/a", "new", False)])],
)
def test_retained_messages_can_be_left_out_or_marked(broker, old, retained, expected):
    broker.publish("in/a", ["old"], retain=True)
    with Relay(broker, old=old) as relay, subscribed(broker, relay.url, retained=retained) as source:
        broker.publish("in/a", ["new"], retain=True)
        records = []
        wait_until(lambda: records.extend(source.read()) or expected[-1] in records)
    assert records == expected


@pytest.mark.parametrize("old", [False, True], ids=["5", "3.1.1"])
def test_a_resumed_run_is_not_given_the_retained_messages_again(broker, old):
    broker.publish("in/a", ["retained"], retain=True)
    with Relay(broker, old=old) as relay:
        with subscribed(broker, relay.url) as source:
            payloads(source, "retained")
        with reading(Mqtt(relay.url, "in/#"), position=True) as source:
            for word in ("first", "second"):
                broker.publish("in/a", [word])
                assert payloads(source, word) == [word]


@pytest.mark.parametrize("old", [False, True], ids=["5", "3.1.1"])
@pytest.mark.parametrize("count", [0, 45])  # more than a broker sends in 3.1.1 before it is acknowledged
def test_a_source_has_caught_up_when_it_has_given_all_retained_messages(broker, old, count):
    for n in range(count):
        broker.publish(f"in/{n}", ["kept"], retain=True)
    with Relay(broker, old=old) as relay, reading(Mqtt(relay.url, "in/#")) as source:
        records = []
        wait_until(lambda: records.extend(source.read()) or source.acknowledge() or source.has_caught_up())
    assert len(records) == count


def test_a_new_session_gives_only_the_retained_messages_that_are_news(broker):
    broker.publish("in/a", ["from before"], retain=True)
    with Relay(broker) as relay, subscribed(broker, relay.url, client_id="site") as source:
        broker.publish("in/b", ["seen when it was new"], retain=True)
        payloads(source, "seen when it was new")
        relay.holding = True
        relay.cut(wait=False)
        with broker.client("site", version5=True) as other:  # starts the session afresh, and ends it
            other.loop()
        broker.publish("in/c", ["missed"], retain=True)
        relay.holding = False
        found = payloads(source, "missed")
        broker.publish("in/a", ["end"])
        assert found + payloads(source, "end") == ["missed", "end"]


def test_a_source_says_why_it_waits_and_starts_when_the_broker_does(broker):
    broker.publish("in/a", ["retained"], retain=True)
    broker.stop()
    with reading(Mqtt(broker.url, "in/#"), context := Context()) as source:
        assert wait_until(lambda: context.problems) == {
            "disconnected": f"step waits for {broker.url}: Connection refused"
        }
        assert source.read() == []
        broker.start()
        assert payloads(source, "retained") == ["retained"]
    assert context.problems == {}


def test_bad_payloads_are_rejected_with_topic_cause_and_remedy(broker):
    context = Context()
    with subscribed(broker, context=context, format="json") as source:
        broker.publish("in/a", [b"{oops", b'"\xff"', b"[" * 100_000, b"\xef\xbb\xbf1", json.dumps("end")])
        assert payloads(source, "end") == [1, "end"]
    (record, broken), (_, binary), (_, deep) = context.rejected
    assert record == ("in/a", b"{oops")
    assert "topic 'in/a'" in broken and "is not JSON" in broken and 'format="text"' in broken
    assert 'format="bytes"' in binary and "nested too deeply" in deep


def test_records_that_cannot_be_published_are_rejected(broker):
    context = Context()
    bad = ["bare", ("a/+", "x"), ("a\0", "x"), (7, "x"), ("a", {"not": "text"}), ("a", "\udc80")]
    with broker.listening("#") as heard, writing(Mqtt(broker.url), context) as sink:
        sink.write([*bad, ("a", "good")], TAG)
        sink.flush()
        assert wait_until(lambda: heard) == [("a", b"good")]
    assert [record for record, _ in context.rejected] == bad
    assert 'format="json"' in context.rejected[4][1]


@pytest.mark.parametrize("old", [False, True], ids=["5", "3.1.1"])
def test_flush_waits_for_the_broker_and_sends_again_what_was_lost(broker, old):
    with broker.listening("out") as heard, Relay(broker, old=old) as relay, writing(Mqtt(relay.url, "out")) as sink:
        sink.write(["0"], TAG)
        sink.flush()
        relay.swallowing = True
        sink.write(numbers(1, 400), TAG)
        flush = threading.Thread(target=sink.flush, daemon=True)
        flush.start()
        wait_until(lambda: relay.swallowed)
        flush.join(0.1)
        assert flush.is_alive()
        relay.cut()
        flush.join(PATIENCE)
        wait_until(lambda: len(heard) >= 400)
    assert [payload.decode() for _, payload in heard] == numbers(0, 400)


def test_a_login_takes_its_password_from_the_environment(tmp_path, monkeypatch, caplog):
    with Mosquitto(tmp_path, users={"site@a": "right"}) as broker:
        url = f"mqtt://site%40a@{HOST}:{broker.port}"
        monkeypatch.delenv("ICEFLOW_MQTT_PASSWORD", raising=False)
        with reading(Mqtt(broker.url, "in/#")) as source:
            assert "refused the login: Not authorized; name a user" in refusal(source)
        with reading(Mqtt(url, "in/#")) as source:
            assert "put the password of 'site@a' in the environment variable ICEFLOW_MQTT_PASSWORD" in refusal(source)
        monkeypatch.setenv("ICEFLOW_MQTT_PASSWORD", SECRET)
        with writing(Mqtt(url, "out")) as sink, pytest.raises(ConfigError, match="refused the login") as caught:
            sink.write(["x"], TAG)
            sink.flush()
        assert SECRET not in str(caught.value) + caplog.text
        monkeypatch.setenv("OTHER", "right")
        with subscribed(broker, url, password_env="OTHER") as source:
            broker.publish("in/a", ["in"], login=("site@a", "right"))
            assert payloads(source, "in") == ["in"]


def test_a_sink_writes_the_whole_of_a_value_or_rejects_it(broker):
    price, array, context = decimal.Decimal("19.90"), np.arange(2000), Context()
    with broker.listening("out") as heard:
        for format, records in (("text", [array, object(), price]), ("json", [array, [price, "\ud83d"]])):
            with writing(Mqtt(broker.url, "out", format=format), context) as sink:
                sink.write(records, TAG)
                sink.flush()
        wait_until(lambda: len(heard) == 3)
    assert heard[0][1] == b"19.90" and len(context.rejected) == 2
    assert [json.loads(payload) for _, payload in heard[1:]] == [list(range(2000)), ["19.90", "\ud83d"]]


@pytest.mark.parametrize(
    ("settings", "record", "message"),
    [
        ({"acl_file": "topic readwrite open"}, ("shut", "x"), "refused a message for 'shut': Not authorized"),
        ({"max_packet_size": 200}, ("open", "x" * 189), "189 bytes for 'open' is too large"),
        ({"message_size_limit": 200}, ("open", "x" * 300), "takes a payload of 300 bytes"),
        ({}, ("open/\U0001fffe", "x"), "does not allow the character"),
    ],
)
def test_a_message_that_the_broker_will_never_take_is_rejected_and_the_rest_are_sent(
    tmp_path, settings, record, message
):
    if "acl_file" in settings:
        (tmp_path / "acl").write_text(settings["acl_file"])
        settings = {"acl_file": tmp_path / "acl"}
    context, largest = Context(), "x" * 188
    with Mosquitto(tmp_path, **settings) as broker, broker.listening("open") as heard:
        with writing(Mqtt(broker.url), context) as sink:
            sink.write([("open", "first"), record, ("open", largest)], TAG)
            sink.flush()
        wait_until(lambda: ("open", largest.encode()) in heard)
    [(rejected, cause)] = context.rejected
    assert rejected == record and message in cause
    assert heard[0] == ("open", b"first") and context.problems == {}


def test_a_broker_that_takes_only_qos_0_is_an_error(tmp_path):
    with Mosquitto(tmp_path, max_qos=0) as broker, writing(Mqtt(broker.url, "a")) as sink:  # noqa: SIM117
        with pytest.raises(InputError, match="takes only QoS 0"):
            sink.write(["x"], TAG)
            sink.flush()


@pytest.mark.parametrize(
    ("answer", "message"),
    [(b"\x87", "refused the subscription to 'in/#': Not authorized"), (b"\0", "grants only QoS 0 for 'in/#'")],
)
def test_a_refused_subscription_is_an_error(answer, message):
    with socket.create_server((HOST, 0)) as server:
        url = f"mqtt://{HOST}:{server.getsockname()[1]}"
        with reading(Mqtt(url, "in/#")) as source, server.accept()[0] as client:
            client.recv(4096)
            client.sendall(b"\x20\x03\0\0\0")
            client.sendall(b"\x90\x04" + client.recv(4096)[2:4] + b"\0" + answer)
            assert message in refusal(source)


def self_signed(path):
    """A file with a certificate for localhost, and its key."""
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.datetime.now(datetime.UTC)
    name, day = x509.Name.from_rfc4514_string(f"CN={path.stem}"), datetime.timedelta(days=1)
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
    certificate = builder.add_extension(x509.SubjectAlternativeName([x509.DNSName("localhost")]), critical=False)
    pem = serialization.Encoding.PEM
    secret = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    path.write_bytes(certificate.sign(key, hashes.SHA256()).public_bytes(pem) + secret)
    return path


def test_tls_to_a_plain_port_is_pointed_out(broker):
    with reading(Mqtt(f"mqtts://{HOST}:{broker.port}", "in/#"), context := Context()):
        assert "check that the port is the one for TLS" in wait_until(lambda: context.problems.get("disconnected"))


def test_an_authority_that_strict_verification_refuses_can_be_mended_as_the_error_says(tmp_path, monkeypatch):
    def openssl(arguments):
        subprocess.run([find("openssl"), *arguments.split()], cwd=tmp_path, check=True, capture_output=True)

    def as_in_python_3_13(**options):
        context = default_context(**options)
        context.verify_flags |= ssl.VERIFY_X509_STRICT
        return context

    default_context, new_key = ssl.create_default_context, "-newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes"
    monkeypatch.setattr(ssl, "create_default_context", as_in_python_3_13)
    openssl(f"req -new -x509 {new_key} -extensions v3_ca -keyout ca.key -out ca.crt -subj /CN=authority")
    openssl(f"req -new {new_key} -keyout broker.key -out broker.csr -subj /CN=localhost")
    openssl("x509 -req -in broker.csr -CA ca.crt -CAkey ca.key -CAcreateserial -out broker.crt")
    with Mosquitto(tmp_path, certfile=tmp_path / "broker.crt", keyfile=tmp_path / "broker.key") as broker:
        url = f"mqtts://localhost:{broker.port}"
        with reading(Mqtt(url, "in/#", ca_file=tmp_path / "ca.crt")) as source:
            command = refusal(source).split("`")[1]
        openssl(command.removeprefix("openssl") + " -subj /CN=authority")
        with subscribed(broker, url, ca_file=tmp_path / "ca.crt") as source:
            assert source.read() == []


def test_tls_verifies_the_broker_and_can_show_a_certificate(tmp_path):
    ours, theirs = self_signed(tmp_path / "client.pem"), self_signed(tmp_path / "broker.pem")
    with Mosquitto(tmp_path, certfile=theirs, keyfile=theirs, cafile=ours, require_certificate="true") as broker:
        url, files = f"mqtts://localhost:{broker.port}", {"ca_file": theirs, "cert_file": ours}
        for mqtt in (Mqtt(url, "in/#"), Mqtt(f"mqtts://{HOST}:{broker.port}", "in/#", **files)):
            with reading(mqtt) as source:
                assert "is not trusted" in refusal(source)
        sent = [*numbers(0, 300), "x" * 100_000]
        with subscribed(broker, url, **files) as source, writing(Mqtt(url, "in/a", **files)) as sink:
            sink.write(sent, TAG)
            sink.flush()
            assert payloads(source, sent[-1]) == sent


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Mqtt(f"mqtt://user:{SECRET}@{HOST}", "a"), "in the environment variable ICEFLOW_MQTT_PASSWORD"),
        (lambda: Mqtt(f"mqtt://user:{SECRET[:4]}", "a"), "bad host or port"),
        (lambda: Mqtt(HOST, "a"), "mqtt://[user@]host[:port]"),
        (lambda: Mqtt(f"mqtt://{HOST}/sensors/#"), "as `topic`"),
        (lambda: Mqtt(f"mqtt://{HOST}", "a", ca_file="ca.pem"), "mqtts://"),
        (lambda: Mqtt(f"mqtt://{HOST}", "a", qos=2), "`qos` is 0 or 1"),
        (lambda: Mqtt(f"mqtt://{HOST}", "a", format="xml"), "`format` is"),
        (lambda: Mqtt(f"mqtt://{HOST}", "a", retained=True), "`retained` is"),
        (lambda: Mqtt(f"mqtt://{HOST}").as_source(), "needs a `topic`"),
        (lambda: Mqtt(f"mqtt://{HOST}", "a/#/b").as_source(), "# comes last"),
        (lambda: Mqtt(f"mqtt://{HOST}", "a/#").as_sink(), "only for subscribing"),
        (lambda: Mqtt(f"mqtts://{HOST}", "a", ca_file="absent.pem").as_sink().check(), "`ca_file` absent.pem"),
        (lambda: Mqtt(f"mqtts://{HOST}", "a", ca_file=__file__).as_source().check(), "in PEM form"),
    ],
)
def test_mistakes_are_found_before_anything_connects(make, message):
    with pytest.raises(ConfigError) as caught:
        make()
    assert message in str(caught.value) and SECRET[:4] not in str(caught.value)


def test_without_the_client_library_the_error_names_the_extra(monkeypatch):
    monkeypatch.setattr("paho.mqtt.__version__", "2.1.0")
    with pytest.raises(ConfigError, match=r"2\.2 or later"):
        Mqtt(f"mqtt://{HOST}", "a").as_source().check()
    monkeypatch.setitem(sys.modules, "paho.mqtt", None)
    with pytest.raises(ConfigError, match=r"iceflow\[mqtt\]"):
        Mqtt(f"mqtt://{HOST}", "a").as_source().check()
