"""Hearing the views' clicks while a cell is busy.

ipykernel 7 reads its shell socket in a thread of its own, and queues each message for the main thread. This looks at
them on their way. It is not a public interface, so nothing depends on it: every message still goes on to the kernel.
"""

import functools
import logging
from collections.abc import Callable
from typing import Any

import IPython

_listeners: dict[str, Callable[[Any], None]] = {}  # by the id of a view's comm


def listen(comm_id: str, listener: Callable[[Any], None]) -> bool:
    """Pass a widget's custom messages to `listener`, which must not block. Says whether this kernel allows it."""
    _listeners[comm_id] = listener
    return _install()


def forget(comm_id: str) -> None:
    _listeners.pop(comm_id, None)


@functools.cache
def _install() -> bool:
    kernel = IPython.get_ipython().kernel
    try:
        stream, loop, original = (
            kernel.shell_stream,
            kernel.shell_channel_thread.io_loop,
            kernel.shell_channel_thread_main,
        )
    except AttributeError:
        return False

    async def receive(frames: list[Any]) -> None:
        try:
            _look_at(kernel.session, frames)
        except Exception:  # the kernel reports what is wrong with a message
            logging.getLogger("nbtasks").debug("A shell message could not be read.", exc_info=True)
        await original(frames)

    loop.add_callback(stream.on_recv, receive, copy=False)
    return True


def _look_at(session: Any, frames: list[Any]) -> None:
    _, parts = session.feed_identities(frames, copy=False)
    message = session.deserialize(parts, content=False, copy=False)  # checks the signature, and does not use it up
    if message["msg_type"] != "comm_msg":
        return
    content = session.unpack(message["content"])
    listener = _listeners.get(content["comm_id"])
    if listener and content["data"].get("method") == "custom":
        listener(content["data"]["content"])
