"""The file connectors in whole flows, with real processes."""

import gzip
import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

import iceflow as ice

COPY = """
    import iceflow as ice

    def build(input: str, output: str, follow: bool = False, instances: int = 1) -> ice.Flow:
        flow = ice.Flow("copy")
        rows = flow.source(ice.io.Csv(input, follow=follow), name="read", instances=instances, on_error="divert")
        rows.sink(ice.io.Csv(output), name="write")
        rows.errors.sink(ice.io.Jsonl("bad.jsonl"))
        return flow
"""


def test_a_shared_table_is_copied_exactly_once_to_gzip_through_kill_9(shell):
    rows = [f'{n},"first\n{n},second"\n' for n in range(150_000)]
    shell.write("in.csv", "n,text\n" + "".join(rows[:100_000]) + "ragged\n" + "".join(rows[100_000:]))
    output, params = shell.directory / "out.csv.gz", {"input": "in.csv", "output": "out.csv.gz", "instances": 3}
    command = (shell.write("copy_rows.py", COPY), "--workers", 2, "--state", "state")
    first = shell.run(*command, params=params)
    first.until(lambda: output.exists() and output.stat().st_size > 50_000)
    first.kill_all()
    assert shell.run(*command, params=params).popen.wait(120) == 0
    header, _, body = gzip.decompress(output.read_bytes()).decode().partition("\n")
    assert header == "n,text"
    assert sorted(body.split('"\n')[:-1]) == sorted(row[:-2] for row in rows)
    (bad,) = map(json.loads, shell.read("bad.jsonl").splitlines())
    assert bad["record"] == "ragged" and bad["error"].startswith("in.csv:200002: ")


def test_a_followed_table_shows_each_row_once_through_rotation_and_kill_9(shell):
    log, params = shell.directory / "in.csv", {"input": "in.csv", "output": "out.csv", "follow": "true"}
    command = (shell.write("copy_rows.py", COPY), "--state", "state")
    log.write_text("a,b\n1,x\n2,ha")
    run = shell.run(*command, params=params)
    run.until(lambda: shell.read("out.csv") == "a,b\n1,x\n")
    run.kill_all()
    with log.open("a") as file:
        file.write("lf\n")
    log.rename(shell.directory / "in.csv.1")
    log.write_text("b;a\ny;3\n")
    run = shell.run(*command, params=params)
    run.until(lambda: shell.read("out.csv").endswith("3,y\n"))
    run.interrupt()
    run.finish(130)
    assert shell.read("out.csv") == "a,b\n1,x\n2,half\n3,y\n"


def test_an_endless_flow_ends_quietly_when_its_reader_has_left(shell):
    shell.write("in.csv", "a,b\n1,2\n")
    params = {"input": "in.csv", "output": "-", "follow": "true"}
    run = shell.run(shell.write("copy_rows.py", COPY), params=params, stdout=subprocess.PIPE)
    assert run.popen.stdout.readline() == b"a,b\n"
    run.popen.stdout.close()
    assert run.finish(0).err == ""


@pytest.mark.parametrize(
    ("source", "sink"),
    [
        ("in.csv", "in.csv"),
        ("later.csv", "./later.csv"),
        ("*.csv*", "out.csv.gz"),
        ("later [1].csv", "later [1].csv"),
        ("d [1]/*.csv", "d [1]/out.csv"),
    ],
)
def test_a_followed_input_is_not_written_over_even_before_it_exists(tmp_path, monkeypatch, source, sink):
    monkeypatch.chdir(tmp_path)
    Path("in.csv").touch()
    Path("d [1]").mkdir()
    flow = ice.Flow("copy")
    flow.source(ice.io.Csv(source, follow=True)).sink(ice.io.Csv(sink))
    with pytest.raises(ice.GraphError, match="would write over"):
        flow.compile()


def test_a_word_count_of_a_plain_file_loads_no_code_for_other_inputs(tmp_path):
    (tmp_path / "in.txt").write_text("a b a\n")
    command = [sys.executable, "-X", "importtime", "-m", "iceflow", "run", "word-count", "-p", "input=in.txt"]
    run = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    assert "a\t2" in run.stdout and "iceflow.io.files.reading.source" in run.stderr
    assert not re.findall(r"iceflow\.io\.\S*(?:following|spool|csv|decompression|mqtt)\S*", run.stderr)
