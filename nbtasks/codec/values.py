"""Values as the bytes that a store keeps, and the rule for which bytes may be loaded.

The first byte says what follows:

    j  JSON
    p  a pickle
    b  a pickle whose large parts are blobs: their count, their digests, the pickle. Its buffers come first. The rest
       are values, whose persistent id in the pickle is a number and their digest
    r  a value that is itself a blob: its digest, then a short text that shows it
    m  several values: a JSON header with their lengths, a newline, the values
    s  an HMAC-SHA256 over the purpose and the value that follows it
    0xFF  an encrypted value: see `nbtasks.codec.encryption`

With a secret, values and blobs are encrypted. Code is signed, which gives equal code an equal digest, and is then a
blob. Format 1 signed all pickles, and encrypted nothing.

A digest is the first half of a SHA-256 or, for an encrypted blob, of an HMAC, in hex. So whatever vouches for a digest
vouches for its blob too. A private store names its largest blobs by `nbtasks.codec.quick_digests`.
"""

import functools
import hashlib
import hmac
import io
import json
import mmap
import pickle
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Final

from nbtasks.codec import format_1, json_values, quick_digests
from nbtasks.codec.blame import blame
from nbtasks.codec.containers import LoadedContainers, is_long_and_flat
from nbtasks.codec.encryption import ENCRYPTED, Cipher, EncryptedBlob
from nbtasks.codec.json_values import ATOMS
from nbtasks.codec.pickling import Pickler, PicklerWithout
from nbtasks.codec.reach import Reach
from nbtasks.core import current
from nbtasks.core.reprs import brief, format_size
from nbtasks.exceptions import DecodeError, EncodeError, LimitExceededError, TrustError

DIGEST: Final = 32
MAC: Final = 32
LARGE_BUFFER: Final = 1 << 16
MAPPED_SIZE: Final = 1 << 24  # a map holds a file descriptor, so smaller blobs are copied
SHARED_SIZE: Final = 1 << 11  # an argument this large is stored once, however many steps take it
INLINE_SIZE: Final = 1 << 15  # a result this large is kept apart from its step

# Purposes: a signed value cannot be passed off as another kind.
ARGUMENTS: Final = b"arguments"
RESULT: Final = b"result"
CODE: Final = b"code"
ERROR: Final = b"error"
HEADERS: Final = b"headers"

JSON_FIX: Final = "Convert it to lists, dicts, strings and numbers, or set `secret` on both sides to send pickles."


def digest_of(data: Any) -> str:
    return hashlib.sha256(data).hexdigest()[:DIGEST]


def join_parts(header: Any, parts: Sequence[bytes]) -> bytes:
    return b"".join([b"m", json.dumps([header, *map(len, parts)]).encode(), b"\n", *parts])


def split_parts(data: bytes) -> tuple[Any, list[bytes]]:
    start = data.index(b"\n") + 1
    header, *lengths = json.loads(data[1:start])
    parts = []
    for length in lengths:
        parts.append(data[start : start + length])
        start += length
    return header, parts


def blob_of(data: bytes) -> str | None:
    """The digest of the blob that a value is, if it is one."""
    return data[1 : 1 + DIGEST].decode() if data[:1] == b"r" else None


def may_be_a_blob(data: bytes) -> bool:
    """As far as can be told without the secret."""
    return data[:1] not in (b"j", b"p")


def buffer_digests(data: bytes) -> list[str]:
    if data[:1] != b"b":
        return []
    return [data[at : at + DIGEST].decode() for at in range(5, 5 + DIGEST * int.from_bytes(data[1:5]), DIGEST)]


class Preview:
    """Stands for a large argument where only its looks are wanted."""

    def __init__(self, text: str) -> None:
        self.text = text

    def __repr__(self) -> str:
        return self.text


class Codec:
    """`private` says that nobody else can read or write the store. `fetch` gives a blob by its digest."""

    def __init__(self, private: bool, secret: str | None, max_size: int, fetch: Callable[[str], Any]) -> None:
        self.private = private
        self.max_size = max_size
        self.fetch = fetch
        self.can_pickle = private or bool(secret)
        self.json_only = not self.can_pickle  # for values; an eager run still loads its code
        self._key = secret.encode() if secret and not private else None
        self.cipher = Cipher(self._key) if self._key else None
        self.digest_key: Callable[[], bytes] | None = None  # gives a private store's
        self.containers: LoadedContainers | None = None  # an executor's

    def digest(self, data: Any) -> str:
        if self.cipher:
            return self.cipher.digest(data)[:DIGEST]
        if self.digest_key and len(data) >= quick_digests.SMALLEST:
            return quick_digests.quick_digest(self.digest_key(), data)
        return digest_of(data)

    def for_reply(self, arguments: bytes) -> "Codec":
        """The codec for all that a step stores: one that was sent with no secret has to be readable with none."""
        if self.cipher and arguments[:1] not in (ENCRYPTED, b"s"):
            return self.without_secret()
        return self

    def without_secret(self) -> "Codec":
        return Codec(self.private, None, self.max_size, self.fetch)

    def checked_blob(self, digest: str, data: Any) -> Any:
        """A blob's content, from what the store has under its digest."""
        if self.private:
            if isinstance(data, mmap.mmap) and len(data) < MAPPED_SIZE:
                with data:
                    return bytearray(data)
            return data
        if self.cipher and data[:1] == ENCRYPTED:
            content = self.cipher.decrypt(digest.encode(), data)
            if content is not None:
                return content
        if digest_of(data) == digest:
            return data
        if data[:1] == ENCRYPTED:
            raise self._untrusted("value")
        raise TrustError("Part of this value was altered in the store, so it was not loaded.")

    def mac(self, purpose: bytes, data: bytes) -> bytes:
        return hmac.digest(self._key, b"%s\0%s" % (purpose, data), "sha256") if self._key else b""

    def sign(self, purpose: bytes, data: bytes) -> bytes:
        return b"s" + self.mac(purpose, data) + data if self._key else data

    def encrypt(self, purpose: bytes, data: bytes) -> bytes:
        return self.cipher.encrypt(purpose, data) if self.cipher else data

    def decrypt(self, purpose: bytes, data: bytes) -> bytes:
        """What is not encrypted is returned as it is."""
        if data[:1] != ENCRYPTED:
            return data
        content = self.cipher.decrypt(purpose, data) if self.cipher else None
        if content is None:
            raise self._untrusted(purpose.decode())
        return content

    def trusts(self, purpose: bytes, data: bytes, mac: bytes) -> bool:
        return self.private or (bool(self._key) and hmac.compare_digest(mac, self.mac(purpose, data)))

    def verify(self, purpose: bytes, data: bytes) -> tuple[bytes, bool]:
        """The value, decrypted or without its signature, and whether its pickles may be loaded."""
        tag = data[:1]
        if tag == ENCRYPTED:
            return self.decrypt(purpose, data), True
        if tag != b"s":
            return data, self.private
        if not self.trusts(purpose, data[1 + MAC :], data[1 : 1 + MAC]):
            raise self._untrusted(purpose.decode())
        return data[1 + MAC :], True

    def _untrusted(self, what: str) -> TrustError:
        if self._key:
            return TrustError(
                f"The secret does not fit the {what}, so nothing was loaded. "
                "The secret differs between the two sides, or the data was altered."
            )
        who = "the worker" if current.in_executor else "this process"
        return TrustError(f"A secret protects the {what}, and {who} has no secret. Start it with NBTASKS_SECRET set.")

    def load(self, purpose: bytes, data: bytes) -> Any:
        return self.load_verified(*self.verify(purpose, data))

    def load_verified(self, data: bytes, trusted: bool, preview: bool = False) -> Any:
        tag = data[:1]
        if tag == b"j":
            return json_values.loads(data[1:])
        if tag == b"r":
            if preview:
                return Preview(data[1 + DIGEST :].decode(errors="replace"))
            return self._load_blob(data[1 : 1 + DIGEST].decode(), trusted)
        if tag not in (b"p", b"b"):
            raise DecodeError("The stored value is damaged: it begins with no known tag.")
        if not trusted:
            raise TrustError(
                "The store holds an unsigned pickle here. Anyone could have put it there, so it was not loaded."
            )
        if tag == b"p":
            return format_1.loads(data[1:])
        digests = buffer_digests(data)
        buffers = (bytearray(blob) if isinstance(blob, bytes) else blob for blob in map(self.fetch, digests))
        load_part = functools.cache(lambda part: self._load_blob(part[1], trusted))  # two names for one stay so
        return format_1.loads_in_parts(data[5 + DIGEST * len(digests) :], buffers, load_part)

    def _load_blob(self, digest: str, trusted: bool) -> Any:
        def load() -> Any:
            return self.load_verified(bytes(self.fetch(digest)), trusted)

        if self.containers and trusted:
            return self.containers.get(digest, load)
        return load()

    def whole(self, data: bytes) -> bytes:
        """A value's own bytes, which are fetched if it is a blob."""
        digest = blob_of(data)
        return bytes(self.fetch(digest)) if digest else data

    def blobs_of(self, purpose: bytes, data: bytes) -> list[str]:
        """The digests of the blobs that a value needs."""
        digest = blob_of(self.verify(purpose, data)[0])
        return [digest, *buffer_digests(self.fetch(digest))] if digest else []

    def load_arguments(self, data: bytes, preview: bool = False) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """With `preview`, large arguments are not loaded."""
        data, trusted = self.verify(ARGUMENTS, data)
        if data[:1] != b"m":
            return tuple(self.load_verified(data, trusted)), {}
        names, parts = split_parts(data)
        values = [self.load_verified(part, trusted, preview) for part in parts]
        count = len(values) - len(names)
        return tuple(values[:count]), dict(zip(names, values[count:], strict=True))


class _Bounded(io.BytesIO):
    """Stops a pickler as soon as it has written too much."""

    room: float

    def write(self, data: Any) -> int:
        self.take(memoryview(data).nbytes)
        return super().write(data)

    def take(self, size: int) -> None:
        self.room -= size
        if self.room < 0:
            raise OverflowError


class Packer:
    """Encodes the values of one send or one outcome, and collects their blobs."""

    def __init__(self, codec: Codec) -> None:
        self.codec = codec
        self.contents: dict[str, Any] = {}  # of its blobs, by digest
        self.tasks: list[str] = []  # the name of each task inside the code that it has packed
        self.reach = Reach()  # of all that it has packed
        self.is_same_machine = codec.private  # whether the steps can open this machine's files
        self._is_result = False  # a result is a value for good, and refers to no file
        self.plain_arguments: list[bytes] = []  # each step's, before they were encrypted
        self._shared: dict[tuple[int, bool], tuple[Any, bytes]] = {}  # holds the object, so its id stays its own
        self._buffers: dict[tuple[int, int], tuple[Any, str]] = {}

    def wants_json(self, serializer: str | None) -> bool:
        if serializer == "pickle" and self.codec.json_only:
            raise TrustError("Through a shared broker, the serializer 'pickle' needs `secret` set on both sides.")
        return serializer == "json" or self.codec.json_only

    def keep(self, data: Any) -> str:
        digest = self.codec.digest(data)
        self.contents.setdefault(digest, data)
        return digest

    def blobs(self) -> dict[str, Any]:
        """Those that it has collected, as the store is to keep them."""
        cipher = self.codec.cipher
        if cipher is None:
            return dict(self.contents)
        return {digest: EncryptedBlob(cipher, digest, content) for digest, content in self.contents.items()}

    def result(self, value: Any, as_json: bool) -> bytes:
        self._is_result = True
        return self.codec.encrypt(RESULT, self.value(value, as_json, INLINE_SIZE))

    def arguments(self, args: tuple[Any, ...], kwargs: Mapping[str, Any], as_json: bool) -> bytes:
        data = b""
        if not kwargs and _are_small_atoms(args):
            data = b"j" + json_values.dumps(args) if as_json else b"p" + pickle.dumps(args, 5)
        if not 0 < len(data) < SHARED_SIZE:
            data = join_parts(list(kwargs), [self._argument(value, as_json) for value in (*args, *kwargs.values())])
        self.plain_arguments.append(data)
        return self.codec.encrypt(ARGUMENTS, data)

    def _argument(self, value: Any, as_json: bool) -> bytes:
        if known := self._shared.get((id(value), as_json)):
            return known[1]
        data = self.value(value, as_json, SHARED_SIZE)
        if data[:1] == b"r" or callable(value):
            self._shared[id(value), as_json] = value, data
        return data

    def value(self, value: Any, as_json: bool, inline: int, limit: int | None = None) -> bytes:
        """Not encrypted. From `inline` bytes up it becomes a blob."""
        limit = limit or self.codec.max_size
        if as_json:
            try:
                data = b"j" + json_values.dumps(value, limit)
            except OverflowError:
                raise _too_large(limit) from None
            except EncodeError as error:
                fix = JSON_FIX if self.codec.json_only else "Convert it, or let the serializer be 'pickle'."
                raise EncodeError(f"{error}. {fix}") from None
        elif type(value) in ATOMS:
            data = b"p" + pickle.dumps(value, 5)
        else:
            data = self.pickled(value, limit)[0]
        if len(data) > limit:
            raise _too_large(limit)
        return self.inline_or_kept(data, value, inline)

    def inline_or_kept(self, data: bytes, value: Any, inline: int) -> bytes:
        if len(data) < inline and data[:1] != b"b":
            return data
        return b"r" + self.keep(data).encode() + brief(value).encode(errors="replace")

    def code(self, task: Any) -> tuple[bytes, Pickler]:
        """As `pickled`. A long list or dict among its variables is stored apart, so an executor can keep it loaded."""
        data, pickler = self.pickled(task, self.codec.max_size)
        if len(data) < INLINE_SIZE:
            return data, pickler
        variables = {id(value): value for _, _, value in pickler.variables}
        containers = filter(is_long_and_flat, variables.values())
        parts = {
            id(container): (number, self.keep(b"p" + pickle.dumps(container, 5)))
            for number, container in enumerate(containers)
        }
        return self.pickled(task, self.codec.max_size, parts=parts) if parts else (data, pickler)

    def pickled(
        self, value: Any, limit: int, in_one_piece: bool = False, parts: Mapping[int, tuple[int, str]] | None = None
    ) -> tuple[bytes, Pickler]:
        """`parts` has the persistent id of each object that is stored apart, by its `id`."""
        file, buffers = _Bounded(), []
        file.room = limit

        def in_band(buffer: pickle.PickleBuffer) -> bool:
            view = buffer.raw()
            if in_one_piece or view.nbytes < LARGE_BUFFER:
                return True
            file.take(view.nbytes)
            buffers.append(view)
            return False

        is_same_machine = None if self._is_result else self.is_same_machine
        if parts:
            pickler: Pickler = PicklerWithout(parts, file, in_band, is_same_machine)
        else:
            pickler = Pickler(file, in_band, is_same_machine)
        try:
            pickler.dump(value)
        except Exception as error:
            if file.room < 0:
                raise _too_large(limit) from None
            raise EncodeError(blame(pickler, error)) from None
        if not self._is_result:
            self.reach.add(pickler)
        digests = [*map(self._keep_buffer, buffers), *(digest for _, digest in (parts or {}).values())]
        tag = b"b" + len(digests).to_bytes(4) if digests else b"p"
        return b"".join([tag, "".join(digests).encode(), file.getbuffer()]), pickler

    def _keep_buffer(self, view: memoryview) -> str:
        key = id(view.obj), view.nbytes
        if key not in self._buffers:
            self._buffers[key] = view, self.keep(view)
        return self._buffers[key][1]


def _are_small_atoms(args: tuple[Any, ...]) -> bool:
    for value in args:
        kind = type(value)
        if kind not in ATOMS or (kind is str and len(value) >= SHARED_SIZE):
            return False
    return True


def _too_large(limit: int) -> LimitExceededError:
    return LimitExceededError(
        f"it is larger than the limit for one value, {format_size(limit)} (the setting max_value_size). "
        "Write it to a file and pass the path."
    )
