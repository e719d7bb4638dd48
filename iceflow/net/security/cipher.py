"""The three ways in which IceFlow encrypts. Each is a standard construction from the `cryptography` package.

`encrypt` uses a shared secret, `encrypt_repeatably` does so deterministically, and `encrypt_for` uses the reader's
public key. A failure to decrypt raises `Malformed`. Every function may be called from any thread.
"""

from collections.abc import Callable
from typing import TypeAlias

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.ciphers.aead import AESGCM, AESSIV
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from iceflow.model.errors import Malformed

Entropy: TypeAlias = Callable[[int], bytes]  # returns the given number of random bytes

SECRET_BYTES = 32
NONCE_BYTES = 12

_POINT_BYTES = 65  # an uncompressed point of P-256
_UNREADABLE = "a ciphertext that its key does not open"


def encrypt(secret: bytes, plaintext: bytes, entropy: Entropy) -> bytes:
    """Encrypt with AES-256-GCM, and return the nonce, the ciphertext and the tag.

    The nonce is random. A counter would be unsafe, because a crash can lose a commit, whose numbers are then reused.
    """
    nonce = entropy(NONCE_BYTES)
    return nonce + AESGCM(secret).encrypt(nonce, plaintext, None)


def decrypt(secret: bytes, encrypted: bytes) -> bytes:
    view = memoryview(encrypted)
    try:
        return AESGCM(secret).decrypt(view[:NONCE_BYTES], view[NONCE_BYTES:], None)
    except (InvalidTag, ValueError):
        raise Malformed(_UNREADABLE) from None


def encrypt_repeatably(secret: bytes, plaintext: bytes, name: bytes) -> bytes:
    """Encrypt with AES-SIV, which needs no nonce. Content that is encrypted again after a restart keeps its digest."""
    return AESSIV(secret).encrypt(plaintext, [name])


def decrypt_repeatable(secret: bytes, encrypted: bytes, name: bytes) -> bytes:
    try:
        return AESSIV(secret).decrypt(encrypted, [name])
    except (InvalidTag, ValueError):
        raise Malformed(_UNREADABLE) from None


def encrypt_for(
    reader: ec.EllipticCurvePublicKey, plaintext: bytes, one_time_key: ec.EllipticCurvePrivateKey, entropy: Entropy
) -> bytes:
    """Encrypt for one reader. Return the one-time public key, followed by `encrypt` under the secret from ECDH."""
    point = one_time_key.public_key().public_bytes(
        serialization.Encoding.X962, serialization.PublicFormat.UncompressedPoint
    )
    return point + encrypt(derive(one_time_key.exchange(ec.ECDH(), reader), point), plaintext, entropy)


def decrypt_as(reader: ec.EllipticCurvePrivateKey, encrypted: bytes) -> bytes:
    point = encrypted[:_POINT_BYTES]
    try:
        one_time_key = ec.EllipticCurvePublicKey.from_encoded_point(ec.SECP256R1(), point)
    except ValueError:
        raise Malformed(_UNREADABLE) from None
    return decrypt(derive(reader.exchange(ec.ECDH(), one_time_key), point), encrypted[_POINT_BYTES:])


def derive(secret: bytes, purpose: bytes) -> bytes:
    """Derive a secret for one purpose, by HKDF-SHA256 without a salt."""
    return HKDF(SHA256(), SECRET_BYTES, salt=None, info=purpose).derive(secret)
