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
    task_class: tuple[str, bytes | str]  # the name of its app's `Task`, and its pickle or why it has none


def summary(conf: Settings, folder: str, task_class: type) -> tuple[Any, ...]:
    """Equal to an earlier summary if nothing has changed. Cheap enough for every send."""
    variables = os.environ._data  # type: ignore[attr-defined]  # decoding them all would cost more than a send
    revisions = [signal.revision for signal in signals.ALL]
    return folder, sys.path[:], variables.copy(), conf.revision, revisions, task_class


def _packed(task_class: type) -> bytes | str:
    """Tasks that have it from their own module need no copy, so only a step that does is failed for this."""
    try:
        return dump(task_class)[0]
    except Exception as error:
        return str(error)


def capture(conf: Settings, folder: str, task_class: type) -> SenderEnvironment:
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
    return SenderEnvironment(
        folder, path, dict(os.environ), settings, receivers, (task_class.__qualname__, _packed(task_class))
    )
