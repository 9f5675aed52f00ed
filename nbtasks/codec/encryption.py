"""Encryption with the secret, for a store that others can read.

An encrypted value is the byte 0xFF, which begins no text, a random nonce of 12 bytes, and the AES-256-GCM ciphertext.
Its purpose is the associated data, so that one kind of value cannot be passed off as another.
"""

import hmac
import os
from typing import Any, Final

ENCRYPTED: Final = b"\xff"
NONCE: Final = 12
OVERHEAD: Final = 1 + NONCE + 16


class Cipher:
    def __init__(self, secret: bytes) -> None:
        from cryptography.exceptions import InvalidTag  # slow to import, and most apps have no secret
        from cryptography.hazmat.primitives.ciphers.aead import AESGCM

        self._mismatch = InvalidTag
        self._aes = AESGCM(hmac.digest(secret, b"nbtasks encryption", "sha256"))
        self._digest_key = hmac.digest(secret, b"nbtasks digests", "sha256")

    def encrypt(self, purpose: bytes, data: Any) -> bytes:
        nonce = os.urandom(NONCE)
        return ENCRYPTED + nonce + self._aes.encrypt(nonce, data, purpose)

    def decrypt(self, purpose: bytes, data: bytes) -> bytes | None:
        """None if it was altered, or encrypted with another secret or for another purpose."""
        if len(data) < OVERHEAD:
            return None
        try:
            return self._aes.decrypt(data[1 : 1 + NONCE], memoryview(data)[1 + NONCE :], purpose)
        except self._mismatch:
            return None

    def digest(self, data: Any) -> str:
        """Keyed, so that a reader of the store cannot test a guess at what it stands for."""
        keyed = hmac.new(self._digest_key, digestmod="sha256")
        keyed.update(data)
        return keyed.hexdigest()


class EncryptedBlob:
    """Encrypted only when a store asks for its bytes, which it does not if it has the blob already."""

    def __init__(self, cipher: Cipher, digest: str, content: Any) -> None:
        self._cipher = cipher
        self._digest = digest
        self._content = content

    def __len__(self) -> int:
        return len(self._content) + OVERHEAD

    def __bytes__(self) -> bytes:
        return self._cipher.encrypt(self._digest.encode(), self._content)
