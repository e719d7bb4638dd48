"""The bytes of the stream's messages and stored rows. Manifests are chained by hash, so their bytes must not drift."""

import asyncio

import msgpack
import pytest

from iceflow.codec.messages import decode
from iceflow.model.errors import Malformed
from iceflow.model.times import AFTER_ALL, BEFORE_ALL
from iceflow.store import open_store
from iceflow.store.batch import WriteBatch
from iceflow.stream import Publisher, Subscriber
from iceflow.stream.protocol.head import Head
from iceflow.stream.protocol.manifest import Manifest, ManifestEntry
from iceflow.stream.protocol.rescaling import Rescale, RescaleMarker, RescaleStage
from tests.support.forwarders import forwarder_uri

# The store of a Publisher of release 0.1.0, with retain=True, which has sent [1, 2] and ["three"] in epoch 3.
OLD_ROWS = {
    "6f00000001000000000000000100000000": "0100920102",
    "7708067265616465720801310000000000000001": (
        "84a17601a76f626a65637473919900010191c40765706f63683d33020301c420151e42b33e46ba6fbe72a0bbeeb2216c3aff538a"
        "aa5bbc603c406c5f5bc87313c4050100920102a866726f6e7469657203a870726576696f7573c400"
    ),
    "7708067075626c69630801300000000000000001": (
        "85a17601a76f626a65637473919900010191c40765706f63683d33020301c420151e42b33e46ba6fbe72a0bbeeb2216c3aff538a"
        "aa5bbc603c406c5f5bc87313c4050100920102a866726f6e7469657203a870726576696f7573c400a66f666673657400"
    ),
    "6f00000001000000000000000200000000": "010091a57468726565",
    "7708067265616465720801310000000000000002": (
        "84a17601a76f626a65637473919900010291c40765706f63683d33010701c420a7252e452d73b4ea9671a9a0797228141dcf378e"
        "33da58167a2be91547e61624c409010091a57468726565a866726f6e7469657203a870726576696f7573c40841f534d695c1e321"
    ),
    "7708067075626c69630801300000000000000002": (
        "85a17601a76f626a65637473919900010291c40765706f63683d33010701c420a7252e452d73b4ea9671a9a0797228141dcf378e"
        "33da58167a2be91547e61624c409010091a57468726565a866726f6e7469657203a870726576696f7573c40841fc37f6fb32811e"
        "a66f666673657402"
    ),
    "7075626c6973686572": (
        "85a5666163747382aa7468652073747265616da92f6f6c642f6e657773ab7375627363726962657273aa5b27726561646572275d"
        "a372756ecf345abd17bd0032e7a866726f6e7469657203a473656e7403a67772697465729281a36f75749201029295a672656164"
        "65720102c40868e9bb7167fe898c9203d3c00000000000000095a67075626c69630002c408e1b810b8b2a3a51a9203d3c0000000"
        "00000000"
    ),
}
WITH_MARKER = (
    "86a17601a76f626a6563747390a866726f6e7469657207a870726576696f7573c4083132333435363738a977617465726d61726b"
    "fba46d61726b92029409a1610102"
)
HEAD = (
    "89a17601a372756e05a5666972737401a46c61737402a473656e7403a5656e646564c2a56c616e657381a3612f31920104a87072"
    "6f677265737301a9696e7374616e63657302"
)
ENTRY = [0, 1, 1, [b"epoch=0"], 1, 10, 1, bytes(32), None]


def test_messages_keep_their_bytes():
    marker = RescaleMarker(RescaleStage.GAVE, Rescale(9, "a", 1, 2))
    assert Manifest([], 7, b"12345678", None, -5, marker).encode().hex() == WITH_MARKER
    assert Head(5, 1, 2, 3, False, {"a/1": (1, 4)}, 1, 2).encode().hex() == HEAD
    assert decode(bytes.fromhex(HEAD), Head).consumers["a/1"].last == 4
    for content in [WITH_MARKER, *(row for key, row in OLD_ROWS.items() if key.startswith(b"w".hex()))]:
        assert Manifest.decode(bytes.fromhex(content)).encode().hex() == content


def test_a_manifest_leaves_out_a_watermark_that_says_nothing_and_the_key_id_of_a_plain_object():
    entries = [ManifestEntry(*ENTRY), ManifestEntry(*ENTRY, bytes(8))]
    fields = msgpack.unpackb(Manifest(entries, None, b"", watermark=int(str(BEFORE_ALL))).encode())
    assert fields == {"v": 1, "objects": [ENTRY, [*ENTRY, bytes(8)]], "frontier": None, "previous": b""}


@pytest.mark.parametrize(
    "wrong",
    [
        {"objects": [ENTRY[:-1]]},
        {"objects": [[*ENTRY, bytes(7)]]},
        {"objects": [[*ENTRY, bytes(8), 0]]},
        {"objects": [[-1, *ENTRY[1:]]]},
        {"objects": [[True, *ENTRY[1:]]]},
        {"frontier": -1},
        {"offset": -1},
        {"watermark": AFTER_ALL},
        {"mark": [4, [9, "a", 1, 2]]},
        {"mark": [1, [9, "a", 0, 2]]},
        {"v": 2},
    ],
    ids=str,
)
def test_a_manifest_with_a_wrong_field_is_refused(wrong):
    fields = {"v": 1, "objects": [ENTRY], "frontier": 0, "previous": b"", "unknown": 1}
    assert Manifest.decode(msgpack.packb(fields)).records == 1
    with pytest.raises(Malformed):
        Manifest.decode(msgpack.packb(fields | wrong))


async def test_a_publisher_continues_the_stream_that_release_0_1_0_stored(tmp_path):
    (tmp_path / "iceflow-format").write_text("1\n")
    store, writes = open_store(tmp_path / "stream.db", durable=False), WriteBatch()
    for key, row in OLD_ROWS.items():
        writes.put(bytes.fromhex(key), bytes.fromhex(row))
    store.commit(writes)
    store.close()

    async def read():
        async with Subscriber("/old", "news", name="reader", **access) as subscriber:
            return [(batch.tag.epoch, batch.records) async for batch in subscriber]

    with forwarder_uri() as uri:
        access = {"insecure": True, "forwarder": uri}
        async with Publisher("/old", "news", state=tmp_path, subscribers=["reader"], **access) as publisher:
            await publisher.send([4])
            batches, _ = await asyncio.gather(read(), publisher.end())
    assert (batches, publisher.sent) == ([(3, [1, 2]), (3, ["three"]), (3, [4])], 4)
    assert (tmp_path / "iceflow-format").read_text() != "1\n"
