"""The messages that nbtasks publishes, and telling them from other programs'."""

import contextlib
import json
import struct
from collections.abc import Callable
from typing import Any, Final

import amqp
from amqp.method_framing import frame_handler

READY: Final = "nbtasks.ready"
UNREADABLE: Final = "nbtasks.unreadable"  # never published: it stands for properties that could not be decoded
TRANSIENT: Final = 1

HEADER_FRAME: Final = 2
PROPERTIES_START: Final = 12  # in a header frame, after the class, the weight and the body's size
TYPE_FLAG: Final = 0x0020

Frame = tuple[int, int, bytes]  # its kind, channel and payload


def announcement(body: dict[str, Any]) -> amqp.Message:
    """A lost one is published again, so it is not worth a write to the broker's disk."""
    return amqp.Message(
        json.dumps(body), type=READY, content_type="application/json", content_encoding="utf-8", delivery_mode=TRANSIENT
    )


def is_foreign(message: amqp.Message) -> bool:
    return bool(message.properties.get("type") != READY)


def read_announcement(message: amqp.Message) -> dict[str, Any]:
    """Empty if it is malformed."""
    with contextlib.suppress(ValueError, TypeError):
        return dict(json.loads(message.body))
    return {}


def tolerant_frame_handler(connection: Any, callback: Any) -> Callable[[Frame], Any]:
    """py-amqp raises on some properties that RabbitMQ allows, such as a correlation id that is not UTF-8.

    That would end the connection, and every reconnection would count against the message's delivery limit.
    """
    handle = frame_handler(connection, callback)

    def handle_tolerantly(frame: Frame) -> Any:
        kind, channel, payload = frame
        if kind == HEADER_FRAME and not _can_decode(payload):
            properties = struct.pack(">HB", TYPE_FLAG, len(UNREADABLE)) + UNREADABLE.encode()
            payload = payload[:PROPERTIES_START] + properties
        return handle((kind, channel, payload))

    return handle_tolerantly


def _can_decode(header: bytes) -> bool:
    try:
        amqp.Message().inbound_header(header)
    except (ValueError, OverflowError, OSError, struct.error, amqp.FrameSyntaxError):
        return False
    return True
