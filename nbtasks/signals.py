"""Signals for set-up and monitoring. A receiver runs in the process where the event happens."""

import logging
from collections.abc import Callable
from typing import Any, TypeVar, overload

F = TypeVar("F", bound=Callable[..., Any])
logger = logging.getLogger("nbtasks")


class Signal:
    """An event that functions can be connected to, such as `task_prerun`. They run where it happens.

    Args:
        name: The signal's name.

    Example:
        >>> from nbtasks import signals
        >>> @signals.task_success.connect
        ... def announce(result, **details):
        ...     print("got", result)
        >>> print(add.apply((1, 2)).output, end="")
        got 3
        >>> signals.task_success.disconnect(announce)
        True
    """

    def __init__(self, name: str) -> None:
        self.name = name
        self.receivers: dict[Any, tuple[Callable[..., Any], str | None]] = {}  # key -> receiver, task name
        self.revision = 0

    @overload
    def connect(self, receiver: F, sender: Any = None, **options: Any) -> F: ...

    @overload
    def connect(self, receiver: None = None, sender: Any = None, **options: Any) -> Callable[[F], F]: ...

    def connect(self, receiver: Any = None, sender: Any = None, **options: Any) -> Any:
        """Have a function called at each signal. Also a decorator.

        Args:
            receiver: It is called with `sender`, `signal` and the signal's details, all by keyword.
            sender: A task or its name, to hear of that task only.
            **options: `dispatch_uid`, a key under which it replaces an earlier receiver. Others are ignored.

        Example:
            >>> from nbtasks import signals
            >>> @signals.task_prerun.connect(sender=add)
            ... def announce(task, **details):
            ...     print("starting", task.name)
            >>> signals.task_prerun.disconnect(announce, sender=add)
            True
        """
        if receiver is None:
            return lambda function: self.connect(function, sender, **options)
        if not _takes_any_keyword(receiver):
            raise ValueError(f"The {self.name} receiver {receiver!r} has to take any keyword. Add **kwargs to it.")
        name = getattr(sender, "name", sender)
        self.receivers[options.get("dispatch_uid") or _key(receiver, name)] = receiver, name
        self.revision += 1
        return receiver

    def disconnect(self, receiver: Any = None, sender: Any = None, dispatch_uid: Any = None) -> bool:
        """Stop calling a receiver, and say whether it was connected.

        Args:
            receiver: The function.
            sender: As it was given to `connect`.
            dispatch_uid: As it was given to `connect`, in place of the function.

        Example:
            >>> from nbtasks import signals
            >>> signals.task_prerun.disconnect(print)
            False
        """
        self.revision += 1
        return bool(self.receivers.pop(dispatch_uid or _key(receiver, getattr(sender, "name", sender)), None))

    def send(self, sender: Any = None, **details: Any) -> None:
        """Call the receivers in this process. One that raises is logged.

        Args:
            sender: The task that the signal is about.
            **details: Passed on to each receiver.

        Example:
            >>> from nbtasks import signals
            >>> signals.task_success.send(add, result=3)
        """
        for receiver, only in list(self.receivers.values()):
            if only is None or only == getattr(sender, "name", sender):
                self.send_to(receiver, sender, **details)

    def send_to(self, receiver: Callable[..., Any], sender: Any, /, **details: Any) -> None:
        try:
            receiver(sender=sender, signal=self, **details)
        except Exception:
            logger.exception("A receiver of %s failed.", self.name)

    def __dir__(self) -> list[str]:
        return [name for name in super().__dir__() if name not in ("receivers", "revision", "send_to")]

    def __reduce__(self) -> str:
        return self.name

    def __repr__(self) -> str:
        return f"<Signal {self.name}>"


def _takes_any_keyword(receiver: Callable[..., Any]) -> bool:
    """One that does not would fail at each signal, with only a line in a log to show for it."""
    import inspect

    function = receiver if inspect.isroutine(receiver) else type(receiver).__call__
    code = getattr(function, "__code__", None)
    return callable(receiver) and (code is None or bool(code.co_flags & inspect.CO_VARKEYWORDS))


def _key(receiver: Any, sender: str | None) -> Any:
    """A function goes by its name, so that running its cell again replaces it."""
    name = getattr(receiver, "__qualname__", "<")
    if "<" in name or hasattr(receiver, "__self__"):
        return receiver, sender
    return f"{receiver.__module__}.{name}", sender


task_prerun = Signal("task_prerun")
task_postrun = Signal("task_postrun")
task_success = Signal("task_success")
task_failure = Signal("task_failure")
task_retry = Signal("task_retry")
task_revoked = Signal("task_revoked")
before_task_publish = Signal("before_task_publish")
after_task_publish = Signal("after_task_publish")
worker_process_init = Signal("worker_process_init")
worker_process_shutdown = Signal("worker_process_shutdown")
setup_logging = Signal("setup_logging")

_OF_EVERY_STEP = (task_prerun, task_postrun, task_success, task_failure, task_retry, worker_process_init)
ALL = (*_OF_EVERY_STEP, task_revoked, before_task_publish, after_task_publish, worker_process_shutdown, setup_logging)

# For `any()`, so that a signal which nobody receives costs nothing.
RECEIVERS = tuple(signal.receivers for signal in _OF_EVERY_STEP)
PUBLISH_RECEIVERS = (before_task_publish.receivers, after_task_publish.receivers)
