"""What a local run keeps of its sender: working folder, `sys.path`, environment, settings and signal receivers.

It goes to the workers through a pipe and never to the store, since an environment holds passwords.
"""

import contextlib
import os
import sys
from typing import Any, NamedTuple

from nbtasks import signals
from nbtasks.codec.pickling import dump
from nbtasks.core.settings import Settings
from nbtasks.exceptions import EncodeError


class SenderEnvironment(NamedTuple):
    folder: str
    path: list[str]
    environment: dict[str, str]
    settings: dict[str, bytes]  # pickled, each on its own
    receivers: list[tuple[str, bytes]]  # a signal's name, and its pickled (receiver, sender)


def summary(conf: Settings, folder: str) -> tuple[Any, ...]:
    """Equal to an earlier summary if nothing has changed. Cheap enough for every send."""
    variables = os.environ._data  # type: ignore[attr-defined]  # decoding them all would cost more than a send
    return folder, sys.path[:], variables.copy(), conf.revision, [signal.revision for signal in signals.ALL]


def capture(conf: Settings, folder: str) -> SenderEnvironment:
    settings = {}
    for name, value in conf.changed().items():
        with contextlib.suppress(Exception):  # a router that does not pickle still works in the sender
            if name != "beat_schedule":
                settings[name] = dump(value)[0]
    receivers = []
    for signal in signals.ALL:
        for entry in signal.receivers.values():
            try:
                receivers.append((signal.name, dump(entry)[0]))
            except Exception as error:
                raise EncodeError(
                    f"The {signal.name} receiver {entry[0]!r} cannot be sent to workers: {error}"
                ) from None
    path = [os.path.abspath(os.path.join(folder, entry)) for entry in sys.path if isinstance(entry, str)]
    return SenderEnvironment(folder, path, dict(os.environ), settings, receivers)
