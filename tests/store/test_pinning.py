"""A pinned store gives its rows and files as they were, whatever the store does afterwards."""

import threading
from contextlib import closing
from random import Random

import pytest

from iceflow.model.errors import StoreError
from iceflow.store import open_store
from iceflow.store.batch import WriteBatch
from tests.store.helpers import commit, contents


def change(store, model, random):
    batch = WriteBatch()
    for _ in range(random.randint(1, 8)):
        key, choice = bytes(random.choices(b"abcd", k=3)), random.random()
        if choice < 0.75:
            batch.put(key, model.setdefault(key, b"") + (added := random.randbytes(random.randrange(100))))
            model[key] += added
        else:
            prefix = key if choice < 0.95 else key[: random.randint(1, 2)]
            (batch.delete if prefix == key else batch.delete_prefix)(prefix)
            for gone in [stored for stored in model if stored.startswith(prefix)]:
                del model[gone]
    store.commit(batch)


@pytest.mark.parametrize("seed", range(3))
def test_pins_outlast_rotations_deleted_prefixes_and_the_closing_of_the_store(tmp_path, small_journals, seed):
    random, model, pins = Random(seed), {}, []
    with closing(open_store(tmp_path / "store", durable=seed == 0)) as store:
        for number in range(150):
            if number % 7 == 0:
                pins.append((store.pin(None), sorted(model.items())))
            change(store, model, random)
    assert (tmp_path / "store").stat().st_size, "the journals never rotated"
    with pytest.raises(StoreError, match="closed"):
        store.pin(None)
    assert contents(tmp_path / "store") == model
    for pinned, expected in pins:
        with closing(pinned):
            rows = list(pinned.rows())
            assert sorted(rows) == expected and list(pinned.rows()) == rows
    assert contents(tmp_path / "store") == model


def test_a_pin_from_another_thread_shows_only_whole_commits(tmp_path, small_journals):
    keys = [b"%d" % n for n in range(10)]
    with closing(open_store(tmp_path / "store", durable=False)) as store:

        def write():
            for number in range(1, 300):
                commit(store, dict.fromkeys(keys, b"%d" % number))

        commit(store, dict.fromkeys(keys, b"0"))
        (writer := threading.Thread(target=write)).start()
        is_last = False
        while not is_last:
            is_last = not writer.is_alive()
            with closing(store.pin(None)) as pinned:
                rows = sorted(pinned.rows())
                assert rows == [(key, rows[0][1]) for key in keys]
        assert rows[0][1] == b"299"


def test_pinned_files_are_read_as_they_were(tmp_path):
    (files := tmp_path / "files" / "inner").mkdir(parents=True)
    for name, content in {"grows": b"first", "goes": b"second", "empty": b""}.items():
        (files / name).write_bytes(content)
    with closing(open_store(tmp_path / "store", durable=False)) as store, closing(store.pin(files.parent)) as pinned:
        with (files / "grows").open("ab") as file:
            file.write(b" and more")
        (files / "goes").unlink()
        (files / "new").touch()
        assert dict(pinned.file_blocks()) == {b"inner/grows": b"first", b"inner/goes": b"second", b"inner/empty": b""}
