"""Nothing but the right key opens a ciphertext, and nothing opens one that was changed."""

import os
from functools import partial

import pytest

from iceflow.model.errors import Malformed
from iceflow.net.packets.name import generic
from iceflow.net.security import cipher
from iceflow.net.security.keys import Anchor

PLAINTEXT = b"a record that nobody else may read"
SECRET, OTHER_SECRET = bytes(range(32)), bytes(range(1, 33))
SENDER, READER, OTHER_READER = map(Anchor.create(generic("app")).issue, "abc")

# Each is the encryption, the decryption, and a decryption with the wrong key.
WAYS = {
    "with a random nonce": (
        lambda: cipher.encrypt(SECRET, PLAINTEXT, os.urandom),
        partial(cipher.decrypt, SECRET),
        partial(cipher.decrypt, OTHER_SECRET),
    ),
    "repeatably": (
        lambda: cipher.encrypt_repeatably(SECRET, PLAINTEXT, b"1"),
        partial(cipher.decrypt_repeatable, SECRET, name=b"1"),
        partial(cipher.decrypt_repeatable, OTHER_SECRET, name=b"1"),
    ),
    "for a certificate": (lambda: SENDER.encrypt_for(READER.own, PLAINTEXT), READER.decrypt, OTHER_READER.decrypt),
}


@pytest.mark.parametrize("way", WAYS)
def test_only_the_right_key_opens_the_whole_and_unchanged_ciphertext(way):
    encrypt, decrypt, decrypt_wrongly = WAYS[way]
    encrypted = encrypt()
    assert decrypt(encrypted) == PLAINTEXT and PLAINTEXT not in encrypted
    with pytest.raises(Malformed):
        decrypt_wrongly(encrypted)
    for at in range(len(encrypted)):
        for damaged in (encrypted[:at], encrypted[:at] + bytes([encrypted[at] ^ 1]) + encrypted[at + 1 :]):
            with pytest.raises(Malformed):
                decrypt(damaged)


@pytest.mark.parametrize("way", WAYS)
def test_only_the_repeatable_way_gives_the_same_ciphertext_twice(way):
    encrypt = WAYS[way][0]
    assert (encrypt() == encrypt()) == (way == "repeatably")
