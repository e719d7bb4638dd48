"""A file sink that is restored from a snapshot takes back what the old run wrote after it, or refuses."""

import os
import shutil
from pathlib import Path

import pyarrow.parquet
import pytest

from iceflow.io import Lines, Parquet
from iceflow.model.errors import InputError
from iceflow.runtime.actors.connectors import SinkInput, providing
from tests.io.harness import TAG, FakeContext, open_sink

OUT = Path("out")


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


class Runs:
    """The old run writes `before`, is in a snapshot with the first write of `after` under way, and writes the rest."""

    def __init__(self, writable, before, after, *, endless=True):
        self.writable, self.endless, self.position = writable, endless, None
        Path("old").mkdir()
        sink = self._open("old", run=1)
        self.position = write(sink, before)
        write(sink, after[:1])
        shutil.copytree("old", "new")
        self.input.ended = True
        write(sink, after[1:])
        sink.close()

    def restore(self, *records):
        """Nothing is committed, so calling this again is what follows a kill."""
        sink = self._open("new", run=2, restored=True)
        self.input.ended = not self.endless
        write(sink, list(records))
        sink.close()

    def _open(self, directory, **facts):
        context, self.input = FakeContext(Path(directory)), SinkInput(endless=self.endless, **facts)
        context.resumed = self.position is not None
        with providing(self.input):
            return open_sink(self.writable, context, self.position)


def write(sink, records):
    sink.write(records, TAG)
    return sink.flush()


@pytest.mark.parametrize("endless", [False, True])
@pytest.mark.parametrize("existing", [None, "replace"])
@pytest.mark.parametrize("before", [[], ["same", "b"]])
def test_the_file_is_cut_back_however_often_the_restore_is_begun(before, existing, endless):
    runs = Runs(Lines("out", existing=existing), before, ["same", "lost"], endless=endless)
    for records in (["x"], [], ["y"]):
        runs.restore(*records)
        assert OUT.read_text().split() == before + records


def test_a_copy_that_was_made_after_the_snapshot_will_do():
    runs = Runs(Lines("out"), ["a"], ["lost"], endless=False)
    Path(shutil.copy(OUT, "copy")).replace(OUT)
    runs.restore("b")
    assert OUT.read_text() == "a\nb\n"


def test_on_a_new_host_an_endless_flow_begins_a_new_file_and_says_so(caplog):
    runs = Runs(Lines("out"), ["a"], ["lost"])
    OUT.rename("elsewhere")
    runs.restore("x")
    runs.restore("b")
    assert OUT.read_text() == "b\n" and "only the records after the snapshot" in caplog.text


def test_on_a_new_host_a_bounded_flow_needs_its_file():
    runs = Runs(Lines("out"), ["a"], ["lost"], endless=False)
    OUT.unlink()
    with pytest.raises(InputError, match=r"out lacks what the sink had written .*; put that file here"):
        runs.restore("b")
    assert not OUT.exists()


@pytest.mark.parametrize("existing", [None, "append"])
@pytest.mark.parametrize("before", [[], ["a"]])
def test_another_file_in_its_place_is_refused_and_kept(before, existing):
    runs = Runs(Lines("out", existing=existing), before, ["lost"])
    OUT.rename("out.1")
    OUT.write_text("of someone else\n")
    with pytest.raises(InputError, match="is not the file that the sink had"):
        runs.restore("b")
    assert OUT.read_text() == "of someone else\n"


@pytest.mark.parametrize("before", [[], ["a"]])
def test_a_file_that_others_may_append_to_is_left_for_the_operator_to_cut(before):
    OUT.write_text("earlier\n")
    runs, size = Runs(Lines("out", existing="append"), before, ["lost", "too"]), len("earlier\n") + 2 * len(before)
    with pytest.raises(InputError, match=f"`truncate -s {size} {OUT.absolute()}`"):
        runs.restore("b")
    assert OUT.read_text().split() == ["earlier", *before, "lost", "too"]
    os.truncate(OUT, size)
    runs.restore("x")
    runs.restore("b")
    assert OUT.read_text().split() == ["earlier", *before, "b"]


def test_a_parquet_file_that_the_old_run_has_added_to_is_refused():
    runs = Runs(Parquet("out", existing="append"), [{"n": 1}], [{"n": 8}, {"n": 9}], endless=False)
    with pytest.raises(InputError, match="has had this run's rows added since the snapshot"):
        runs.restore({"n": 2})
    OUT.unlink()
    runs.restore({"n": 2})
    assert pyarrow.parquet.read_table(OUT).to_pydict() == {"n": [1, 2]}
