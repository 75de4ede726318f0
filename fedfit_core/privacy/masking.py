"""Double masking (Bonawitz et al., 2017), for vectors that come in nested shells.

Each pair of members agrees on a mask that one adds and the other subtracts. Each also adds a mask
of its own. The others hold shares of both secrets, and reveal one kind for each member: the seed of
its own mask if its upload arrived, and otherwise its key.

Shell 0 is the outermost, and a member holds every shell from its first inwards. A shell's seed
gives those inside it and none outside, so a shell with too few holders stays masked.
"""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers import Cipher
from cryptography.hazmat.primitives.ciphers.aead import ChaCha20Poly1305
from cryptography.hazmat.primitives.ciphers.algorithms import ChaCha20
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF
from numpy.typing import NDArray

from fedfit_core.privacy import shamir
from fedfit_core.privacy.mask_layout import SECRET_BYTES, MaskLayout
from fedfit_core.support.errors import FormatError

Words = NDArray[np.unsignedinteger[Any]]

_NONCE_BYTES = 12
_SHARING, _MASKING = 0, 1


@dataclass(frozen=True)
class Masker:
    """One member. All its keys and seeds follow from `secret`, which is for one update."""

    secret: bytes

    @cached_property
    def public_keys(self) -> str:
        return "".join(_public_hex(self._seed(kind)) for kind in (_SHARING, _MASKING))

    def place_in(self, shells: MaskLayout) -> int:
        keys = [member.keys for member in shells.plan.members]
        if self.public_keys not in keys or len(set(keys)) < len(keys):
            raise FormatError("its group lacks this device, or has a device twice")
        return keys.index(self.public_keys)

    def shares(self, shells: MaskLayout) -> bytes:
        """A message for each member, itself included, one after the other."""
        own, count = self.place_in(shells), len(shells.plan.members)
        secrets = [self._seed(_MASKING), *_chain(self._seed("own mask"), len(shells.sizes))]
        messages = []
        for place, text in enumerate(shamir.split(b"".join(secrets), shells.threshold, count)):
            nonce = os.urandom(_NONCE_BYTES)
            messages.append(nonce + self._cipher(shells, own, place).encrypt(nonce, text, None))
        return b"".join(messages)

    def masked(
        self, shells: MaskLayout, sharers: Sequence[int], plain: Mapping[int, Words]
    ) -> bytes:
        own = self.place_in(shells)
        shells.require_enough(sharers, range(len(shells.plan.members)), own)
        seeds = _chain(self._seed("own mask"), len(shells.sizes))
        sent = {
            shell: plain[shell] + _mask(shells, seeds[shell], shell)
            for shell in shells.sent_by(own, sharers)
        }
        _add_pair_masks(sent, shells, self._seed(_MASKING), own, set(sharers) - {own})
        return b"".join(words.tobytes() for words in sent.values())

    def revealed(
        self,
        shells: MaskLayout,
        sharers: Sequence[int],
        survivors: Sequence[int],
        messages: Sequence[bytes],
    ) -> bytes:
        """One share for each sharer. It must be asked of one list of survivors only."""
        own, opened = self.place_in(shells), shells.first_open(survivors)
        shells.require_enough(survivors, sharers, own)
        shares = []
        try:
            for place, message in zip(sharers, messages, strict=True):
                nonce, sealed = message[:_NONCE_BYTES], message[_NONCE_BYTES:]
                text = self._cipher(shells, place, own).decrypt(nonce, sealed, None)
                start = SECRET_BYTES * (1 + opened if place in survivors else 0)
                shares.append(text[start : start + SECRET_BYTES])
        except (InvalidTag, ValueError) as error:
            raise FormatError("another device's shares cannot be read") from error
        return b"".join(shares)

    def rounding_seed(self) -> int:
        """So that an upload that is made again is the same."""
        return int.from_bytes(self._seed("rounding"))

    def _seed(self, purpose: object) -> bytes:
        return _derive(self.secret, f"seed {purpose}", SECRET_BYTES)

    def _cipher(self, shells: MaskLayout, sender: int, recipient: int) -> ChaCha20Poly1305:
        other = recipient if shells.plan.members[sender].keys == self.public_keys else sender
        agreed = _agree(self._seed(_SHARING), shells, other, _SHARING)
        return ChaCha20Poly1305(_derive(agreed, f"shares {sender} {recipient} {shells.identity}"))


def unmasked_sums(
    shells: MaskLayout,
    sharers: Sequence[int],
    survivors: Sequence[int],
    uploads: Iterable[tuple[int, bytes]],
    revealed: Mapping[int, bytes],
) -> dict[int, Words]:
    """Of the survivors, for each shell that enough of them hold."""
    opened = shells.first_open(survivors)
    sums = {
        shell: np.zeros(size, shells.word)
        for shell, size in enumerate(shells.sizes)
        if shell >= opened
    }
    for place, upload in uploads:
        for shell, words in shells.split(upload, place, sharers).items():
            if shell in sums:
                sums[shell] += words
    secrets = shamir.combine({one: revealed[one] for one in sorted(revealed)[: shells.threshold]})
    for position, place in enumerate(sharers):
        secret = secrets[position * SECRET_BYTES : (position + 1) * SECRET_BYTES]
        held = {shell: sums[shell] for shell in shells.sent_by(place, sharers) if shell in sums}
        if place in survivors:
            seeds = _chain(secret, len(sums))
            for shell, words in held.items():
                words -= _mask(shells, seeds[shell - opened], shell)
        else:
            # What the absentee would have added cancels what the survivors did.
            _add_pair_masks(held, shells, secret, place, survivors)
    return sums


def _add_pair_masks(
    vectors: dict[int, Words], shells: MaskLayout, key_seed: bytes, own: int, others: Iterable[int]
) -> None:
    for other in others:
        agreed = _agree(key_seed, shells, other, _MASKING)
        for shell, words in vectors.items():
            if shell >= shells.first_shells[other]:
                (np.add if own < other else np.subtract)(words, _mask(shells, agreed, shell), words)


def _mask(shells: MaskLayout, secret: bytes, shell: int) -> Words:
    key = _derive(secret, f"mask {shell} {shells.identity}")
    # Each key makes one stream, so its nonce can be zero.
    stream = Cipher(ChaCha20(key, bytes(16)), None).encryptor()
    size = shells.sizes[shell] * shells.word.itemsize
    return np.frombuffer(stream.update(bytes(size)), shells.word)


def _chain(seed: bytes, count: int) -> list[bytes]:
    seeds = [seed]
    while len(seeds) < count:
        seeds.append(_derive(seeds[-1], "next shell", SECRET_BYTES))
    return seeds


def _agree(seed: bytes, shells: MaskLayout, other: int, kind: int) -> bytes:
    public = bytes.fromhex(shells.plan.members[other].keys)[32 * kind : 32 * (kind + 1)]
    try:
        return _private_key(seed).exchange(X25519PublicKey.from_public_bytes(public))
    except ValueError as error:
        raise FormatError("another device's key is not valid") from error


def _private_key(seed: bytes) -> X25519PrivateKey:
    return X25519PrivateKey.from_private_bytes(_derive(seed, "key"))


def _public_hex(seed: bytes) -> str:
    return _private_key(seed).public_key().public_bytes_raw().hex()


def _derive(secret: bytes, purpose: str, length: int = 32) -> bytes:
    return HKDF(SHA256(), length, None, f"fedfit {purpose}".encode()).derive(secret)
