"""Reads an actor's output as docs/protocol.md describes. It imports no IceFlow.

    python consumer.py /APP ACTOR ANCHOR.cert       for a result that is public
    python consumer.py /APP ACTOR KEYS              for any result, with a directory from `iceflow keys issue`

It needs python-ndn, msgpack, zstandard and cryptography, finds its forwarder in NDN_CLIENT_TRANSPORT, and prints the
repr of each record. It knows the forms for tuples only, and expects `retain` to keep what it has not read yet.
"""

import asyncio
import base64
import os
import sys
import time
from hashlib import sha256
from pathlib import Path

import msgpack
import zstandard
from Cryptodome.PublicKey import ECC  # python-ndn's own dependency
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF
from cryptography.hazmat.primitives.serialization import load_pem_private_key
from ndn.app_support.security_v2 import parse_certificate
from ndn.appv2 import NDNApp, pass_all
from ndn.client_conf import default_face
from ndn.encoding import Component, Name, parse_data
from ndn.security.validator.known_key_validator import verify_ecdsa
from ndn.types import InterestNack, InterestTimeout

ENCRYPTED = "the results of {actor!r} are encrypted; give an issued key directory, or make them `public` in the flow"
NO_ANSWER = "{actor!r} did not hand out its content key; check that your key is neither expired nor revoked"
KEY_PATIENCE_SECONDS = 30


class Unreadable(Exception):
    pass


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


def read_certificate(path):
    return base64.b64decode(path.read_bytes())


def decrypt(secret, ciphertext):
    return AESGCM(secret).decrypt(ciphertext[:12], ciphertext[12:], None)


def decrypt_with_private_key(private_key, ciphertext):
    point = ciphertext[:65]
    shared = private_key.exchange(ec.ECDH(), ec.EllipticCurvePublicKey.from_encoded_point(ec.SECP256R1(), point))
    return decrypt(HKDF(SHA256(), 32, salt=None, info=point).derive(shared), ciphertext[65:])


class Consumer:
    def __init__(self, ndn, app, keys):
        """`keys` is an issued directory, or only the anchor's certificate."""
        self.ndn, self.app = ndn, Name.from_str(app)
        self.anchor = read_certificate(keys / "anchor.cert" if keys.is_dir() else keys)
        self.certificate = self.private_key = None
        if (keys / "node.key").exists():
            self.certificate = read_certificate(keys / "node.cert")
            self.private_key = load_pem_private_key((keys / "node.key").read_bytes(), password=None)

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

        async def fetch_secret(key_id):
            if self.private_key is None:
                raise Unreadable(ENCRYPTED.format(actor=actor))
            asking = signed(word("content-key"), word(key_id), word(self.certificate), word(os.urandom(8)))
            try:
                answer = await asyncio.wait_for(asking, KEY_PATIENCE_SECONDS)
            except TimeoutError:
                raise Unreadable(NO_ANSWER.format(actor=actor)) from None
            return decrypt_with_private_key(self.private_key, bytes(parse_data(answer)[2]))

        head = read_message(await signed(word("head"), word("observe-" + os.urandom(8).hex())))
        require(head["run"] == run, "a head of another run")
        number, chain, secrets = head["first"], None, {}
        while not (head["ended"] and number > head["last"]):
            packet = await signed(word("window"), word("public", 32), word(0), version, word(number))
            window = read_message(packet)
            require(chain in (None, window["previous"]), "a broken chain")
            for _, partition, index, tag, count, size, segments, digest, content, *rest in window["objects"]:
                key_id = rest[0] if rest else None
                if key_id is not None and key_id not in secrets:
                    secrets[key_id] = await fetch_secret(key_id)
                if content is None:
                    name = [*prefix, word("data"), word(partition), word(index), version, *map(word, tag)]
                    parts = [
                        self.fetch([*name, Component.from_segment(n)], forwarding_hint=hint) for n in range(segments)
                    ]
                    content = b"".join(parse_data(part)[2] for part in await asyncio.gather(*parts))
                require(sha256(content).digest() == digest, "a bad digest")
                records = read_payload(content if key_id is None else decrypt(secrets[key_id], content), size)
                require(len(records) == count, "another number of records")
                print(*map(repr, records), sep="\n", flush=True)
            if window["frontier"] is None:
                return
            number, chain = number + 1, sha256(parse_data(packet)[2]).digest()[:8]


def main(app, actor, keys):
    ndn = NDNApp(face=default_face(os.environ["NDN_CLIENT_TRANSPORT"]))
    consumer, complaints = Consumer(ndn, app, Path(keys)), []

    async def read_all():
        try:
            found = await consumer.find(actor)
            await asyncio.gather(*(consumer.read(actor, n, h, found["run"]) for n, h in enumerate(found["hosts"], 1)))
        except Unreadable as error:
            complaints.append(str(error))
        finally:
            ndn.shutdown()

    ndn.run_forever(after_start=read_all())
    if complaints:
        sys.exit(complaints[0])


if __name__ == "__main__":
    main(*sys.argv[1:])
