import asyncio
import json
import subprocess
import uuid
from collections import Counter
from random import Random

import pytest
from ndn.appv2 import NDNApp, pass_all
from ndn.encoding import Name
from ndn.security import DigestSha256Signer
from ndn.transport.stream_face import UnixFace
from ndn.types import InterestNack, InterestTimeout

from iceflow.local.run_state import forwarder_of
from tests.support.forwarders import forwarder_uri
from tests.support.runs import PATIENCE, ROOT, counts_in, total

CONFIG = (ROOT / "configs/word-count.yaml").read_text()


def prose(seed, lines=30_000):
    random = Random(seed)
    words = [f"w{n}" for n in range(5000)] + ["é", "😀", "a\u2003b", "c\x0cd", "\x00", "e\r"]
    return "\n".join(" ".join(random.choices(words, k=random.randrange(20))) for _ in range(lines))


TEXT = prose(1)
COUNTS = Counter(TEXT.split())


@pytest.fixture
def book(tmp_path):
    (path := tmp_path / "book").write_bytes(TEXT.encode())
    return path


@pytest.mark.parametrize("workers", [1, 2, 4])
def test_the_counts_are_exact_on_any_number_of_workers_and_the_report_adds_up(shell, book, workers):
    run = shell.run("word-count", "--workers", workers, "--report", "report", params={"input": book}).finish()
    assert counts_in(run.out) == COUNTS
    assert run.err == ""
    report = json.loads(shell.read("report"))
    assert report["app"] == "/word-count"
    assert len({node["pid"] for node in report["nodes"].values() if node["alive"]}) == workers
    for producer, consumer in zip(report["actors"], [*report["actors"]][1:], strict=False):
        assert total(report, producer, "records_out") == total(report, consumer, "records_in") > 0
        assert total(report, producer, "bytes_served") > 0 < total(report, consumer, "bytes_fetched")
    assert total(report, "collect-results", "records_in") == len(COUNTS)
    splitters = report["actors"]["lines-to-words"]["instances"]
    assert [row["instance"] for row in splitters] == [1, 2] and all("backlog_bytes" in row for row in splitters)
    assert len({row["node"] for row in splitters} & set(report["nodes"])) == min(workers, 2)


@pytest.mark.parametrize("path", ["empty", "-"])
def test_an_empty_input_gives_no_rows(shell, path):
    shell.write("empty", "")
    run = shell.run("word-count", "--workers", 2, params={"input": path}).finish()
    assert run.out == run.err == ""


def test_standard_input_may_be_a_pipe(shell):
    run = shell.run("word-count", "--workers", 2, params={"input": "-"}, stdin=subprocess.PIPE)
    run.popen.communicate(TEXT.encode(), PATIENCE)
    assert counts_in(run.finish().out) == COUNTS


def test_standard_input_may_be_a_file_and_the_output_too(shell, book):
    with book.open() as file:
        run = shell.run("word-count", "--workers", 2, params={"input": "-", "output": "out"}, stdin=file).finish()
    assert (counts_in(shell.read("out")), run.out) == (COUNTS, "")


def test_sync_alone_can_drive_the_flow(shell, book):
    config = shell.write("slow.yaml", CONFIG + "prefetch: false\n")
    assert counts_in(shell.run(config, "--workers", 2, params={"input": book}).finish().out) == COUNTS


def test_a_second_run_on_one_forwarder_owes_nothing_to_the_first(shell):
    with forwarder_uri() as uri:
        options = ["--workers", 2, "--forwarder", uri, "--app", f"/twice/{uuid.uuid4().hex}"]
        for text in (prose(2, 3000), prose(3, 3000)):
            shell.write("book", text)
            run = shell.run("word-count", *options, params={"input": "book"}).finish()
            assert counts_in(run.out) == Counter(text.split())


def test_processes_with_different_hash_seeds_agree_on_where_a_word_belongs(shell, book):
    config = shell.write("wide.yaml", CONFIG.replace("{min: 1, max: 4}", "2"))
    hosted = ["text-to-lines,lines-to-words/1,word-count/2", "lines-to-words/2,word-count/1,collect-results"]
    with forwarder_uri() as uri:
        common = [config, "-p", f"input={book}", "--forwarder", uri, "--app", f"/seeds/{uuid.uuid4().hex}"]
        nodes = [
            shell.iceflow(
                *("node", *common, "--insecure", "--until-done", "--name", f"n{n}", "--state", n, "--actors", actors),
                env={"PYTHONHASHSEED": str(n)},
            )
            for n, actors in enumerate(hosted, 1)
        ]
        assert counts_in("".join(node.finish().out for node in nodes)) == COUNTS


async def test_a_plain_python_ndn_client_registers_and_fetches_a_retained_object(shell):
    config = shell.write("kept.yaml", CONFIG.replace('"${input}"}', '"${input}"}, retain: true'))
    run = shell.run(config, "--public", "--state", "state", params={"input": "-"}, stdin=subprocess.PIPE)
    run.popen.stdin.write(b"named data\n")
    run.popen.stdin.flush()

    def reported():
        report = shell.status("word-count", "--state", "state")
        return (
            report
            and total(report, "lines-to-words", "records_in")
            and not total(report, "text-to-lines", "backlog_bytes")
        )

    run.until(reported)
    path = forwarder_of(shell.directory / "state").removeprefix("unix://")
    server, client = NDNApp(UnixFace(path)), NDNApp(UnixFace(path))
    loops = [asyncio.create_task(app.main_loop()) for app in (server, client)]
    server.attach_handler(
        "/plain", lambda name, _, reply, __: reply(server.make_data(name, b"hi", DigestSha256Signer()))
    )

    async def fetch(name):
        while True:
            try:
                return await client.express(name, pass_all, can_be_prefix=True, must_be_fresh=True)
            except (InterestNack, InterestTimeout):
                await asyncio.sleep(0.05)

    async with asyncio.timeout(PATIENCE):
        while not (server.face.running and client.face.running):
            await asyncio.sleep(0.01)
        assert await server.register("/plain")
        assert (await fetch("/plain/hello"))[1] == b"hi"
        name, content, _ = await fetch("/word-count/text-to-lines/1/data/1/1")
    assert Name.to_str(name).startswith("/word-count/text-to-lines/1/data/1/1/v=")
    assert b"\x08\x07epoch=0" in map(bytes, name)
    assert b"named data" in bytes(content)
    server.shutdown()
    client.shutdown()
    await asyncio.gather(*loops)
    run.popen.stdin.close()
    assert counts_in(run.finish().out) == {"named": 1, "data": 1}


def test_a_reader_that_leaves_early_ends_the_run_quietly(shell):
    shell.write("book", " ".join(map(str, range(100_000))))
    run = shell.run("word-count", "--workers", 2, params={"input": "book"}, stdout=subprocess.PIPE)
    assert run.popen.stdout.readline().endswith(b"\t1\n")
    run.popen.stdout.close()
    assert run.finish().err == ""


def test_a_temporary_directory_too_long_for_a_socket_is_no_obstacle(shell):
    (deep := shell.directory / ("d" * 120)).mkdir()
    run = shell.run("word-count", params={"input": shell.write("book", "a a")}, env={"TMPDIR": str(deep)}).finish()
    assert (run.out, list(deep.iterdir())) == ("a\t2\n", [])
