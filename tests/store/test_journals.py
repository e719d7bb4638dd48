"""The journals in front of the database: what a commit costs, and what a kill or a power cut leaves."""

import errno
import os
import random
import shutil
import sqlite3
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from iceflow.model.errors import StoreError
from iceflow.store import MemoryStore, disk, open_store
from iceflow.store.batch import WriteBatch
from iceflow.store.journaled import erase_old_values
from iceflow.store.journaling.counter import CommitCounter
from iceflow.store.journaling.journal import CommitJournal
from iceflow.store.sqlite import Database
from tests.migration.stored import unpack
from tests.store.helpers import batch_of, commit, contents, disk_bytes, flip, held


@pytest.fixture
def path(tmp_path):
    return tmp_path / "live" / "store"


def as_a_kill_leaves_it(path):
    shutil.rmtree(copy := path.parent.with_name("copy"), ignore_errors=True)
    return shutil.copytree(path.parent, copy) / path.name


def counted(path):
    with closing(CommitCounter(path)) as counter:
        return counter.read()


def query(path, statement):
    with closing(sqlite3.connect(path)) as database:
        return database.execute(statement).fetchall()


def record_calls(monkeypatch, owner, *names):
    calls = []
    for name in names:
        function = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args, n=name, f=function: calls.append(n) or f(*args))
    return calls


@pytest.mark.parametrize("seed", range(3))
def test_it_agrees_with_the_store_in_memory_through_rotations_kills_and_reopenings(path, small_journals, seed):
    rng, store, model = random.Random(seed), open_store(path, durable=False), MemoryStore()

    def some_key():
        return bytes(rng.choices(b"\0ab\xff", k=rng.choice([0, 1, 2, 2, 3, 3, 3, 3, 4, 4, 4, 4])))

    for step in range(500):
        batch = WriteBatch()
        for _ in range(rng.choice([0, 1, 2, 3, 5, 5, 8, 8, 8, 60])):
            key, choice = some_key(), rng.random()
            if choice < 0.7:
                batch.put(key, rng.randbytes(rng.choices([0, 5, 900, 20_000], [3, 30, 5, 1])[0]))
            elif choice < 0.95 or (len(key) < 2 and choice < 0.99):
                batch.delete(key)
            else:
                batch.delete_prefix(key)
        store.write(batch)
        model.write(batch)
        key = some_key()
        assert store.get(key) == model.get(key)
        assert list(store.scan(key)) == list(model.scan(key))
        if step % 23 == 0:
            assert contents(as_a_kill_leaves_it(path)) == dict(model.scan(b"")) == dict(store.scan(b""))
        if step % 100 == 99:
            store.close()
            store = open_store(path, durable=step == 199)
    store.close()


def test_a_scan_misses_no_row_while_the_journals_rotate_under_it(path, small_journals):
    keys = [b"%04d" % n for n in range(2500)]
    with closing(open_store(path, durable=False)) as store:
        commit(store, dict.fromkeys(keys[10:], b"old"))
        commit(store, dict.fromkeys(keys[:10], b"old"))
        seen = []
        for key, _ in store.scan(b""):
            seen.append(key)
            commit(store, {keys[len(seen) * 7 % len(keys)]: b"new"})
    assert seen == keys


@pytest.mark.parametrize("durable", [True, False])
def test_a_write_is_one_append_and_a_flush_is_at_most_one_sync(path, monkeypatch, durable):
    with closing(open_store(path, durable=durable)) as store:
        commit(store, {b"first": b""})
        calls = record_calls(monkeypatch, os, "pwritev", "fsync", "fdatasync")
        store.write(batch_of({b"a": b"1", b"b": bytes(2**20), b"first": None}))
        store.write(batch_of({b"a": b"2"}))
        assert calls == ["pwritev"] * 2
        store.flush()
        store.flush()
        assert calls[2:] == ["fdatasync"] * durable


@pytest.mark.parametrize(("size", "lag", "turns"), [(100, 30, 4000), (2**20, 16, 70)], ids=["small", "large"])
def test_rows_that_are_soon_deleted_do_not_reach_the_database(path, monkeypatch, size, lag, turns):
    stored, put = [], Database._put
    monkeypatch.setattr(Database, "_put", lambda self, rows: put(self, (stored.append(row[0]) or row for row in rows)))
    with closing(open_store(path, durable=False)) as store:
        for n in range(turns):
            commit(store, {b"checkpoint": b"%d" % n, b"%06d" % n: bytes(size), b"%06d" % (n - lag): None})
        assert path.stat().st_size and len(stored) <= 3
        assert disk_bytes(path.parent) < 2**20 + 3 * lag * size


@pytest.mark.parametrize(("size", "rows"), [(10, 15_000), (2**20, 60)], ids=["small", "large"])
def test_memory_stays_small_while_rows_stay_live(path, size, rows):
    with closing(open_store(path, durable=False)) as store:
        tracemalloc.start()
        try:
            for n in range(rows):
                commit(store, {b"%06d" % n: bytes(size)})
            kept_bytes, peak_bytes = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()
        assert kept_bytes < 1.5 * 2**20 and peak_bytes < 2 * 2**20 + 3 * size
        assert sum(len(value) for _, value in store.scan(b"")) == size * rows


def test_the_space_of_a_backlog_is_given_back_by_small_commits(path):
    with closing(open_store(path, durable=False)) as store:
        for n in range(90):
            commit(store, {b"%02d" % n: bytes(2**20)})
        for n in range(90):
            commit(store, {b"%02d" % n: None})
        assert disk_bytes(path.parent) < 40 * 2**20


def test_writes_and_reads_go_on_during_a_flush_which_counts_only_what_came_before_it(path, monkeypatch):
    with closing(open_store(path, durable=True)) as store, ThreadPoolExecutor(1) as pool:
        store.write(batch_of({b"k": b"1"}))
        with held(monkeypatch, disk, "flush_data") as reached:
            flushing = pool.submit(store.flush)
            assert reached.wait(30)
            store.write(batch_of({b"k": b"2"}))
            assert (store.get(b"k"), counted(path), flushing.done()) == (b"2", 0, False)
        flushing.result()
        assert counted(path) == 1
    assert counted(path) == 2


def test_flushes_on_another_thread_keep_up_with_rotations(path, small_journals):
    with closing(open_store(path, durable=True)) as store, ThreadPoolExecutor(1) as pool:
        for n in range(300):
            store.write(batch_of({b"%03d" % n: b"v", b"%03d" % (n - 50): None}))
            flushing = pool.submit(store.flush)
        flushing.result()
        assert counted(path) == 300
        assert list(contents(as_a_kill_leaves_it(path))) == [b"%03d" % n for n in range(250, 300)]


def test_a_power_cut_loses_only_whole_writes_that_were_not_flushed(path, monkeypatch, small_journals):
    """Each stretch of a journal is either as it was at its last flush, or as it was last written."""
    rng, on_disk, states, flush = random.Random(1), {}, [{}], CommitJournal.flush

    def flush_and_note(journal):
        flush(journal)
        if journal.size_bytes and journal.path.parent == path.parent:
            on_disk[journal.path.name] = journal.path.read_bytes()

    monkeypatch.setattr(CommitJournal, "flush", flush_and_note)
    flushed = lost = 0
    with closing(open_store(path, durable=True)) as store:
        for _ in range(150):
            store.write(batch_of({b"%d" % rng.randrange(15): rng.randbytes(rng.choice([9, 700])) for _ in range(2)}))
            states.append(dict(store.scan(b"")))
            if rng.random() < 0.15:
                store.flush()
                flushed = len(states) - 1
            copy = as_a_kill_leaves_it(path)
            for file in copy.parent.glob("store-journal?"):
                new = file.read_bytes()
                old = on_disk.get(file.name, b"").ljust(len(new), b"\0")
                file.write_bytes(b"".join(rng.choice([old, new])[at : at + 512] for at in range(0, len(new), 512)))
            found = contents(copy)
            assert found in states[flushed:]
            lost += found != states[-1]
    assert lost > 30


def test_a_torn_tail_of_any_length_is_dropped_and_never_comes_back(path):
    with closing(open_store(path, durable=True)) as store:
        commit(store, {b"k": b"flushed"})
        journal = max(path.parent.glob("store-journal?"), key=lambda file: file.stat().st_size)
        flushed_bytes = journal.stat().st_size
        store.write(batch_of({b"k": b"torn"}))
        torn_bytes = journal.stat().st_size
        store.write(batch_of({b"later": b"whole"}))
        good = journal.read_bytes()
        for at in range(flushed_bytes, torn_bytes, 2):
            for bad in (good[:at], flip(good, at)):
                copy = as_a_kill_leaves_it(path)
                copy.with_name(journal.name).write_bytes(bad)
                with closing(open_store(copy, durable=False)) as resumed:
                    assert dict(resumed.scan(b"")) == {b"k": b"flushed"}
                    commit(resumed, {b"k": b"anew"})
                assert contents(copy) == {b"k": b"anew"}


def test_a_record_of_another_run_is_not_taken_for_the_next_commit(tmp_path):
    """A value that lies behind the journal's end could hold such a record."""
    runs = []
    for _ in range(2):
        with closing(journal := CommitJournal(tmp_path / "store", 0)):
            journal.open()
            journal.append(1, batch_of({b"k": b"1"}))
            first_bytes = journal.size_bytes
            journal.append(2, batch_of({b"k": b"2"}))
        runs.append(journal.path.read_bytes())
    journal.path.write_bytes(runs[0][:first_bytes] + runs[1][first_bytes:])
    with closing(CommitJournal(tmp_path / "store", 0)) as journal:
        assert len(list(journal.replay(after=0))) == 1


def test_opening_makes_what_a_kill_left_durable_and_counts_it(path):
    with closing(open_store(path, durable=True)) as store:
        store.write(batch_of({b"k": b"not flushed"}))
        copy = as_a_kill_leaves_it(path)
    assert counted(copy) == 0
    with closing(open_store(copy, durable=True)):
        assert counted(copy) == 1
        assert query(copy, "SELECT value FROM entries") == [(b"not flushed",)]


def test_a_flush_that_failed_is_never_taken_for_done(path, monkeypatch):
    def fail(_):
        raise OSError(errno.EIO, "Input/output error")

    with closing(open_store(path, durable=True)) as store:
        with monkeypatch.context() as patch, pytest.raises(StoreError, match="Input/output error"):
            patch.setattr(disk, "flush_data", fail)
            commit(store, {b"k": b"v"})
        with pytest.raises(StoreError, match="Input/output error"):
            store.flush()
    assert counted(path) == 0


def test_damage_to_the_journal_of_an_open_store_is_reported(path):
    with closing(open_store(path, durable=True)) as store:
        commit(store, {b"k": b"value"})
        for journal in path.parent.glob("store-journal?"):
            journal.write_bytes(journal.read_bytes().replace(b"value", b"other"))
        with pytest.raises(StoreError, match="does not match its checksum"):
            store.get(b"k")
    with pytest.raises(StoreError, match="does not match its checksum"):
        contents(path)


@pytest.mark.parametrize("durable", [True, False])
def test_erasing_leaves_old_values_in_no_file(path, small_journals, durable):
    with closing(open_store(path, durable=durable)) as store:
        for n in range(60):
            commit(store, {b"%d" % n: b"secret"})
        commit(store, {b"%d" % n: None for n in range(1, 60)})
        commit(store, {b"0": b"secret"})
        commit(store, {b"0": b"kept"})
    erase_old_values(path)
    assert sorted(os.listdir(path.parent)) == ["store", "store-commits"]
    assert b"secret" not in path.read_bytes() and contents(path) == {b"0": b"kept"}


def test_release_0_1_0_can_open_its_store_until_the_first_write_and_no_store_with_a_journal(path, tmp_path):
    def suits_0_1_0(store):
        count_bytes = store.with_name(f"{store.name}-commits").stat().st_size
        return {"version": query(store, "PRAGMA user_version")[0][0] <= 1, "count": count_bytes == 12}

    unpack("failed", tmp_path)
    old = min(tmp_path.glob("state/nodes/*/node.db"))
    rows = contents(old)
    assert suits_0_1_0(old) == {"version": True, "count": True}
    for store_path in (old, path):
        with closing(open_store(store_path, durable=False)) as store:
            store.write(batch_of({b"new": b"row"}))
    assert suits_0_1_0(old) == {"version": False, "count": False}
    assert not suits_0_1_0(path)["count"]  # its database is still empty
    assert contents(old) == rows | {b"new": b"row"}
