"""Reads an actor's output as docs/protocol.md describes, on python-ndn, msgpack and zstandard. It imports no IceFlow.

    python consumer.py /APP ACTOR ANCHOR.cert       with NDN_CLIENT_TRANSPORT set; prints the repr of each record

It knows the forms for tuples only, and expects `retain` to keep what it has not read yet.
"""

import asyncio
import base64
import os
import sys
import time
from hashlib import sha256

import msgpack
import zstandard
from Cryptodome.PublicKey import ECC  # python-ndn's own dependency
from ndn.app_support.security_v2 import parse_certificate
from ndn.appv2 import NDNApp, pass_all
from ndn.client_conf import default_face
from ndn.encoding import Component, Name, parse_data
from ndn.security.validator.known_key_validator import verify_ecdsa
from ndn.types import InterestNack, InterestTimeout


def word(value, kind=Component.TYPE_GENERIC):
    return Component.from_bytes(value if isinstance(value, bytes) else str(value).encode(), kind)


def require(condition, complaint):
    if not condition:
        raise ValueError(complaint)


def check_signature(packet, certificate):
    key = ECC.import_key(bytes(parse_data(certificate)[2]))
    require(verify_ecdsa(key, parse_data(packet)[3]), "a bad signature")


def read_message(packet):
    message = msgpack.unpackb(parse_data(packet)[2])
    require(message["v"] == 1, "another wire format")
    return message


def read_form(items):
    if not items or not isinstance(items[0], msgpack.ExtType):
        return items
    require(items[0].code in (1, 2), "a form that this consumer does not know")
    return tuple(items[1:]) if items[0].code == 1 else list(zip(*items[1:], strict=True))


def read_payload(payload, size):
    require(payload[:2] in (b"\1\0", b"\1\1"), "another payload format")
    batch = zstandard.decompress(payload[2:], size) if payload[1] else payload[2:]
    return msgpack.unpackb(batch, list_hook=read_form, strict_map_key=False)


class Consumer:
    def __init__(self, ndn, app, anchor):
        self.ndn, self.app, self.anchor = ndn, Name.from_str(app), anchor

    async def fetch(self, name, **options):
        while True:
            try:
                _, _, context = await self.ndn.express(name, pass_all, lifetime=1000, **options)
                return bytes(context["raw_packet"])
            except (InterestNack, InterestTimeout, KeyError):  # python-ndn's error for Data just at the deadline
                await asyncio.sleep(0.1)

    def check(self, packet, certificate, node):
        check_signature(certificate, self.anchor)
        parsed = parse_certificate(certificate)
        require(Name.is_prefix([*self.app, word("node"), word(node), word("KEY")], parsed.name), "another node's key")
        period, now = parsed.signature_info.validity_period, time.strftime("%Y%m%dT%H%M%S", time.gmtime()).encode()
        require(bytes(period.not_before) <= now <= bytes(period.not_after), "a certificate that is not valid now")
        check_signature(packet, certificate)

    async def find(self, actor):
        subject = msgpack.packb([sha256(self.anchor).digest()[:8], [], actor])
        packet = await self.fetch([*self.app, word("sync"), word("find", 32), word(subject), word(os.urandom(8))])
        answer = read_message(packet)
        self.check(packet, answer["certificate"], answer["node"])
        return answer

    async def read(self, actor, instance, host, run):
        prefix, version = [*self.app, word(actor), word(instance)], Component.from_version(run)
        hint = [[*self.app, word("node"), word(host), version]]

        async def signed(*name):
            packet = await self.fetch([*prefix, *name], forwarding_hint=hint)
            self.check(packet, await self.fetch(parse_data(packet)[3].signature_info.key_locator.name), host)
            return packet

        head = read_message(await signed(word("head"), word("observe-" + os.urandom(8).hex())))
        require(head["run"] == run, "a head of another run")
        number, chain = head["first"], None
        while not (head["ended"] and number > head["last"]):
            packet = await signed(word("window"), word("public", 32), word(0), version, word(number))
            window = read_message(packet)
            require(chain in (None, window["previous"]), "a broken chain")
            for _, partition, index, tag, count, size, segments, digest, payload in window["objects"]:
                if payload is None:
                    name = [*prefix, word("data"), word(partition), word(index), version, *map(word, tag)]
                    parts = [
                        self.fetch([*name, Component.from_segment(n)], forwarding_hint=hint) for n in range(segments)
                    ]
                    payload = b"".join(parse_data(part)[2] for part in await asyncio.gather(*parts))
                require(sha256(payload).digest() == digest, "a bad digest")
                records = read_payload(payload, size)
                require(len(records) == count, "another number of records")
                print(*map(repr, records), sep="\n", flush=True)
            if window["frontier"] is None:
                return
            number, chain = number + 1, sha256(parse_data(packet)[2]).digest()[:8]


def main(app, actor, anchor_file):
    ndn = NDNApp(face=default_face(os.environ["NDN_CLIENT_TRANSPORT"]))
    with open(anchor_file) as file:
        consumer = Consumer(ndn, app, base64.b64decode(file.read()))

    async def read_all():
        try:
            found = await consumer.find(actor)
            await asyncio.gather(*(consumer.read(actor, n, h, found["run"]) for n, h in enumerate(found["hosts"], 1)))
        finally:
            ndn.shutdown()

    ndn.run_forever(after_start=read_all())


if __name__ == "__main__":
    main(*sys.argv[1:])
