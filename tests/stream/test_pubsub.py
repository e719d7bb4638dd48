"""`Publisher` and `Subscriber`, over a real forwarder."""

import asyncio
import contextlib
import os
import re
import shutil
import subprocess
import sys
import time
from random import Random

import pytest

from iceflow.model.errors import ConfigError, FlowError, RecordError, StoreError
from iceflow.net.packets.name import from_uri, generic, keyword, split
from iceflow.net.packets.packet import SHA256_WITH_ECDSA, make_data, signature_info
from iceflow.net.security.keys import Anchor
from iceflow.store import MemoryStore
from iceflow.stream import Publisher, Subscriber
from tests.forwarder.clients import until
from tests.node.security.relay import Relay
from tests.support.daemons import unique_app
from tests.support.forwarders import forwarder_uri


@pytest.fixture(scope="module")
def uri():
    with forwarder_uri() as uri:
        yield uri


class Stream:
    """Makes the ends of one stream, each with a key of its own."""

    def __init__(self, directory, uri):
        self.app, self._directory, self._uri = unique_app(), directory, uri
        self._anchor = Anchor.create(from_uri(self.app))

    def _access(self, node):
        if not (self._directory / node).exists():
            self._anchor.issue(node).save(self._directory / node)
        return {"keys": self._directory / node, "forwarder": self._uri}

    def publisher(self, **options):
        return Publisher(self.app, "news", **self._access("writer") | options)

    def subscriber(self, name=None, **options):
        return Subscriber(self.app, "news", name=name, **self._access(name or "observer"), **options)

    async def read(self, name=None):
        async with self.subscriber(name) as subscriber:
            return [record async for batch in subscriber for record in batch.records]


@pytest.fixture
def stream(tmp_path, uri):
    return Stream(tmp_path, uri)


async def test_named_subscribers_get_every_record_in_order_whenever_they_come(stream):
    records = [*range(50), ("a", {1: b"b"}), Random(1).randbytes(300_000)]
    early = asyncio.create_task(stream.read("early"))
    async with stream.publisher(subscribers=["early", "late"]) as publisher:
        for record in records:
            await publisher.send([record])
        ending = asyncio.create_task(publisher.end())
        assert await early == records
        assert not ending.done()
        assert await stream.read("late") == records
        await ending
        assert await stream.read("late") == []


async def test_a_burst_shares_commits_and_arrives_batch_by_batch_without_a_later_send(stream, monkeypatch):
    monkeypatch.setattr("iceflow.stream.pubsub.publisher._SHARING_SECONDS", 60)
    commits, commit = [], MemoryStore.commit
    monkeypatch.setattr(MemoryStore, "commit", lambda store, writes: commits.append(commit(store, writes)))
    async with stream.publisher(subscribers=["named"], retain=True) as publisher:
        for n in range(300):
            await publisher.send([n], epoch=n // 100)
            if n == 150:
                with pytest.raises(RecordError):
                    await publisher.send([object()], epoch=7)
        assert publisher.sent == 300
        for name in ("named", None):
            async with stream.subscriber(name) as subscriber:
                batches = [await anext(subscriber) for _ in range(300)]
                assert [(batch.tag.epoch, batch.records) for batch in batches] == [(n // 100, [n]) for n in range(300)]
                assert len(commits) == 3
        reading = asyncio.create_task(stream.read("named"))
        await publisher.end()
        await reading


@pytest.mark.parametrize("reason", ["untrusted key", "expired certificate"])
async def test_a_forged_acknowledgement_is_logged_and_frees_nothing(stream, uri, caplog, reason):
    keys = stream._anchor.issue("late", now=time.time() - 100, valid_for=99)
    signing = {"info": signature_info(SHA256_WITH_ECDSA, keys.own.name), "sign": keys.sign}

    def forge(interest):
        parts = split(interest.name)
        if generic("report") not in parts:
            return keys.certificate if interest.name == keys.own.name else None
        wrapped = parts[-2] == keyword("again")
        name = b"".join(parts[:-2]) if wrapped else interest.name
        report = make_data(name, b"", **signing if reason == "expired certificate" else {})
        return make_data(interest.name, report) if wrapped else report

    with Relay(uri) as relay:
        relay.on_interest = forge
        async with stream.publisher(subscribers=["late"], forwarder=relay.uri) as publisher:
            await publisher.send([1, 2, 3])
            ending = asyncio.create_task(publisher.end())
            await until(lambda: reason in caplog.text and "(2 so far)" in caplog.text)
            assert not ending.done()
            relay.on_interest = lambda interest: None
            assert await stream.read("late") == [1, 2, 3]
            await ending


async def test_send_waits_for_a_subscriber_that_is_too_far_behind(stream):
    async with stream.publisher(subscribers=["slow"], buffer_bytes=20_000) as publisher:

        async def send_all():
            for n in range(100):
                await publisher.send([bytes([n]) * 2000])
            await publisher.end()

        sending = asyncio.create_task(send_all())
        await asyncio.sleep(0.1)
        assert 0 < publisher.sent <= 10
        assert await stream.read("slow") == [bytes([n]) * 2000 for n in range(100)]
        await sending


async def test_a_publisher_continues_its_stream_from_its_state(stream, tmp_path):
    options = {"subscribers": ["reader"], "state": tmp_path / "state"}
    batches = []

    async def read():
        async with stream.subscriber("reader") as subscriber:
            async for batch in subscriber:
                batches.append(batch)

    reading = asyncio.create_task(read())
    async with stream.publisher(**options) as publisher:
        await publisher.send([1], epoch=3)
        await until(lambda: batches)
        await publisher.send([2])
    async with stream.publisher(**options) as publisher:
        assert publisher.sent == 2
        await publisher.send([3], epoch=4)
        await asyncio.gather(publisher.end(), reading)
    assert [(batch.tag.epoch, batch.records) for batch in batches] == [(3, [1]), (3, [2]), (4, [3])]
    with pytest.raises(ConfigError, match="belongs to another stream: subscribers"):
        await stream.publisher(state=tmp_path / "state").__aenter__()


async def test_an_older_copy_of_a_publishers_state_is_an_error_at_both_ends(stream, tmp_path):
    """The copy goes on to write as many manifests as the original had, so numbers alone would not give it away."""
    current, older = ({"subscribers": ["reader"], "state": tmp_path / name} for name in ("current", "older"))
    async with stream.publisher(**current) as publisher:
        await publisher.send([1])
    shutil.copytree(current["state"], older["state"])
    async with stream.subscriber("reader") as subscriber:
        async with stream.publisher(**current) as publisher:
            await publisher.send([2])
            assert [(await anext(aiter(subscriber))).records for _ in range(2)] == [[1], [2]]
        async with stream.publisher(**older, forwarder=f"unix://{tmp_path}/down") as publisher:
            await publisher.send(["other"])
            await publisher.send([3])
        reading = asyncio.ensure_future(anext(aiter(subscriber)))
        with pytest.raises(StoreError, match="older copy"):
            async with stream.publisher(**older) as publisher:
                try:
                    await publisher.end()
                finally:
                    await asyncio.wait([reading])
        with pytest.raises(FlowError, match="older copy"):
            await reading


async def test_a_subscriber_that_has_handled_nothing_yet_does_not_make_a_resumed_publisher_seem_old(stream, tmp_path):
    """It starts after an acknowledgement that the publisher had fetched, but not committed before it stopped."""
    options = {
        "subscribers": ["reader"],
        "state": tmp_path / "state",
        "buffer_bytes": 2000,
    }  # each manifest is acknowledged
    async with contextlib.AsyncExitStack() as stack:
        second = await stack.enter_async_context(stream.subscriber("reader"))
        async with stream.publisher(**options) as publisher:
            await publisher.send([1])
            await publisher.send([2])
            async with stream.subscriber("reader") as first:
                assert [(await anext(aiter(first))).records for _ in range(2)] == [[1], [2]]
            records = (await anext(aiter(second))).records
        async with stream.publisher(**options) as publisher:
            ending = asyncio.create_task(publisher.end())
            await asyncio.wait([ending], timeout=1.5)  # the subscriber is asked where it is meanwhile
            assert not ending.done()
            records += [record async for batch in second for record in batch.records]
            await asyncio.gather(stack.aclose(), ending)
    assert records in ([2], [1, 2])


async def test_the_next_subscriber_of_a_name_gets_the_batch_that_the_last_one_left_unhandled(stream):
    async with stream.publisher(subscribers=["reader"]) as publisher:
        await publisher.send([1])
        async with stream.subscriber("reader") as subscriber:
            async for batch in subscriber:
                if batch.records == [2]:
                    break
                await publisher.send([2])
        _, records = await asyncio.gather(publisher.end(), stream.read("reader"))
    assert records in ([2], [1, 2])


async def test_a_named_subscriber_is_told_when_its_publisher_has_lost_the_stream(stream):
    async with stream.subscriber("reader") as subscriber:
        async with stream.publisher(subscribers=["reader"]) as publisher:
            await publisher.send([1])
            await anext(aiter(subscriber))
        async with stream.publisher(subscribers=["reader"]):
            with pytest.raises(FlowError, match="has started afresh"):
                await anext(aiter(subscriber))


async def test_an_observer_that_may_drop_records_reads_what_retain_has_kept_and_counts_the_rest(stream):
    records = [bytes([n]) * 1000 for n in range(100)]
    async with stream.publisher(retain="20kB") as publisher, stream.subscriber(missed="drop") as observer:
        for record in records:
            await publisher.send([record])
        await publisher.end()
        heard = [record async for batch in observer for record in batch.records]
    assert 10 <= len(heard) <= 20
    assert heard == records[observer.missed :]


async def test_a_late_observer_fails_unless_it_reads_from_now(stream):
    async with stream.publisher() as publisher:
        await publisher.send([1, 2, 3])
        async with stream.subscriber() as late:
            for _ in range(2):  # a second loop must not take the failure for the end
                with pytest.raises(FlowError, match=r'3 records of .* were gone.*`retain`.*since="now"'):
                    await anext(aiter(late))
    async with stream.publisher(retain=True) as publisher, stream.subscriber(since="now") as observer:
        await publisher.send(["kept, but earlier"])
        reading = asyncio.ensure_future(anext(aiter(observer)))
        while not (await asyncio.wait([reading], timeout=0.1))[0]:
            await publisher.send(["later"])
        assert (reading.result().records, observer.missed) == (["later"], 0)


@pytest.mark.parametrize("name", [None, "reader"])
async def test_a_wait_that_timed_out_does_not_end_the_stream(stream, name):
    options = {"subscribers": [name] if name else [], "retain": True}
    async with stream.subscriber(name) as subscriber, stream.publisher(**options) as publisher:
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(anext(aiter(subscriber)), 0.2)
        await publisher.send([1])
        assert (await anext(aiter(subscriber))).records == [1]


async def test_leaving_a_publisher_delivers_what_it_took_to_slow_subscribers_and_observers(stream):
    records, got = [Random(n).randbytes(20_000) for n in range(8)], {"slow": [], None: []}

    async def read(name):
        async with stream.subscriber(name) as subscriber:
            async for batch in subscriber:
                got[name] += batch.records
                await asyncio.sleep(0.05)

    reading = [asyncio.create_task(read(name)) for name in got]
    with pytest.raises(KeyError):
        async with stream.publisher(subscribers=["slow"], retain=True) as publisher:
            await publisher.send(records[:1])
            await until(lambda: all(got.values()))
            for record in records[1:]:
                await publisher.send([record])
            raise KeyError("the program's own error")
    assert got["slow"] == records
    await until(lambda: got[None] == records)
    with pytest.raises(RecordError, match="has been left"):
        await publisher.send([1])
    for task in reading:
        task.cancel()


async def test_leaving_a_publisher_raises_if_a_subscriber_never_came(stream, monkeypatch):
    monkeypatch.setattr("iceflow.stream.pubsub.publisher._PATIENCE_SECONDS", 0.2)
    with pytest.raises(FlowError, match=r"2 by subscriber 'absent'.*`state`"):
        async with stream.publisher(subscribers=["absent"]) as publisher:
            await publisher.send([1, 2])


async def test_a_record_is_sent_as_it_was_when_send_took_it(stream):
    record = {"text": "x" * 3000, "seen": [0]}
    async with stream.publisher(subscribers=["reader"], buffer_bytes=2000) as publisher:
        await publisher.send([record])
        record["seen"].append(1)
        waiting = asyncio.create_task(publisher.send([record]))  # there is no room for it yet
        await asyncio.sleep(0)
        record["seen"].append(2)
        reading = asyncio.create_task(stream.read("reader"))
        await waiting
        await publisher.end()
    assert [record["seen"] for record in await reading] == [[0], [0, 1]]


async def test_an_observer_notices_an_older_copy_of_the_publishers_state(stream, tmp_path):
    current, older = ({"retain": True, "state": tmp_path / name} for name in ("current", "older"))
    async with stream.publisher(**current) as publisher:
        await publisher.send([1])
    shutil.copytree(current["state"], older["state"])
    async with stream.publisher(**older, forwarder=f"unix://{tmp_path}/down") as publisher:
        await publisher.send(["other"])
        await publisher.send([3])
    async with stream.subscriber() as observer:
        async with stream.publisher(**current) as publisher:
            await publisher.send([2])
            assert [(await anext(aiter(observer))).records for _ in range(2)] == [[1], [2]]
        async with stream.publisher(**older):
            with pytest.raises(FlowError, match="older copy"):
                await anext(aiter(observer))


async def test_an_observer_goes_on_with_a_publisher_that_starts_afresh(stream):
    async with stream.subscriber() as observer:
        for record in ("first", "second"):
            async with stream.publisher(retain=True) as publisher:
                await publisher.send([record])
                assert (await asyncio.wait_for(anext(aiter(observer)), 60)).records == [record]


async def test_mistakes_are_explained_and_leave_the_stream_usable(stream, uri):
    with pytest.raises(ConfigError, match="either `keys` or `insecure=True`"):
        Publisher(stream.app, "news", forwarder=uri)
    async with stream.publisher(subscribers=["reader"]) as publisher:
        await publisher.send([1], epoch=5)
        for records, epoch, message in (
            ([2], 4, "never fall"),
            ("text", 5, "list of records"),
            ([print], 5, "function"),
        ):
            with pytest.raises(RecordError, match=message):
                await publisher.send(records, epoch)
        with pytest.raises(ConfigError, match="did you mean 'reader'"):
            await stream.read("raeder")
        assert (await asyncio.gather(publisher.end(), stream.read("reader")))[1] == [1]
        with pytest.raises(RecordError, match="has ended"):
            await publisher.send([2])


def test_the_manuals_examples_run(uri, tmp_path, pytestconfig):
    manual = (pytestconfig.rootpath / "docs" / "streams.md").read_text().replace("/weather", unique_app())
    for name, code in re.findall(r"```python\n# (\w+\.py)\n(.*?)```", manual, re.DOTALL):
        (tmp_path / name).write_text(code)
    commands = re.search(r"```sh\n(.*?)```", manual, re.DOTALL)[1].splitlines()
    expected = re.search(r"```text\n(.*?)```", manual, re.DOTALL)[1]
    env = os.environ | {"NDN_CLIENT_TRANSPORT": uri, "PATH": f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}"}
    output, background = "", []
    try:
        for command in commands:
            if command.endswith(" &"):
                background.append(subprocess.Popen(command.split()[:-1], cwd=tmp_path, env=env))
            else:
                run = subprocess.run(command.split(), cwd=tmp_path, env=env, capture_output=True, text=True, timeout=90)
                assert run.returncode == 0, run.stderr
                output += "" if "keys" in command else run.stdout
        assert [process.wait(90) for process in background] == [0]
    finally:
        for process in background:
            process.kill()
    assert output == expected
