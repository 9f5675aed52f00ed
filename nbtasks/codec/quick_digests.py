"""Naming a private store's very large blobs, for which SHA-256 would take longer than writing them.

GMAC is about three times as fast. Nobody who lacks the key can make two values that share a digest, and only those
who can write the store have it.
"""

from typing import Any, Final

SMALLEST: Final = 16 << 20  # below this, importing the cipher can cost more than it saves
KEY_SIZE: Final = 16
_PIECE: Final = 1 << 30  # one call takes less than 2 GB
_NONCE: Final = bytes(12)  # equal content has to give an equal digest


def quick_digest(key: bytes, data: Any) -> str:
    from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes

    mac = Cipher(algorithms.AES(key), modes.GCM(_NONCE)).encryptor()
    view = memoryview(data)
    for start in range(0, len(view), _PIECE):
        mac.authenticate_additional_data(view[start : start + _PIECE])
    mac.finalize()
    # The tag is linear in the data, so two bare tags would give the key away to someone who saw a file's name.
    return Cipher(algorithms.AES(key), modes.ECB()).encryptor().update(mac.tag).hex()
