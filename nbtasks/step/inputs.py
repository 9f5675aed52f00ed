"""A step's arguments: its own, with its inputs' values, after what the step before it gives."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

from nbtasks.codec import definitions
from nbtasks.codec.values import CODE, Codec
from nbtasks.core.calls import read_call
from nbtasks.core.plan import ERRBACK, JOIN
from nbtasks.results.nodes import arguments_with_inputs
from nbtasks.store.records import Claim
from nbtasks.tasks.internals import argument_error
from nbtasks.tasks.request import Attempt, Request
from nbtasks.tasks.task import Task


def arguments_of(task: Task[Any, Any], attempt: Attempt, used: list[int]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """`used` collects the `ignore_result` steps whose values were read."""
    fixes = attempt.call.fixes
    if not fixes:
        return _load(task, attempt, used)
    with definitions.fixing(_loader_of(fixes, attempt.connection.codec)):
        return _load(task, attempt, used)


def _loader_of(fixes: Mapping[str, str], codec: Codec) -> Callable[[str], Any]:
    """Loads each of a resume's fixes when the arguments first need it."""

    @functools.cache
    def load(name: str) -> Any:
        if name not in fixes:
            return None
        return codec.load(CODE, bytes(codec.fetch(fixes[name])))

    return load


def _load(task: Task[Any, Any], attempt: Attempt, used: list[int]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    args, kwargs = _as_sent(task, attempt, used)
    call, codec = attempt.call, attempt.connection.codec
    if call.retry_args:
        args, _ = codec.load_arguments(bytes.fromhex(call.retry_args))
    if call.retry_kwargs:
        _, kwargs = codec.load_arguments(bytes.fromhex(call.retry_kwargs))
    return args, kwargs


def _as_sent(task: Task[Any, Any], attempt: Attempt, used: list[int]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    claim, connection = attempt.claim, attempt.connection
    if attempt.call.inputs:
        args, kwargs = arguments_with_inputs(connection.reader(claim.run), claim.args, attempt.call.inputs, used)
    else:
        args, kwargs = connection.codec.load_arguments(claim.args)
    if claim.given is None or attempt.call.immutable:
        return args, kwargs
    if claim.flags & ERRBACK:
        only_id = task._internals.bind or bool(argument_error(task, 3 + len(args), tuple(kwargs)))
        return (*_failure(attempt, only_id), *args), kwargs
    return (connection.reader(claim.run).value(claim.source, claim.given, used), *args), kwargs


def _failure(attempt: Attempt, only_id: bool) -> tuple[Any, ...]:
    """What an errback is told: the failed step's id, or its request, the exception and the traceback's text."""
    claim, connection = attempt.claim, attempt.connection
    reader = connection.reader(claim.run)
    source = reader.record(claim.source)
    failed = reader.origin(source)
    if only_id:
        return (reader.id_of(failed),)
    theirs = Claim(
        *(claim.run, claim.context, failed.number, 0, failed.flags, failed.task, failed.call, failed.args),
        *(failed.queue, failed.priority, failed.source, failed.uses, failed.retries, failed.losses, None),
    )
    request = Request(failed.task, attempt=Attempt(connection, failed.holder, theirs, read_call(failed.call)))
    if not failed.flags & JOIN:
        try:
            request.args, request.kwargs = arguments_with_inputs(reader, failed.args, read_call(failed.call).inputs, [])
            if failed.source >= 0 and not (read_call(failed.call).immutable or failed.flags & ERRBACK):
                [given] = connection.store.values(claim.run, [failed.source])
                request.args = reader.value(failed.source, given, []), *request.args
        except Exception:  # its arguments may be the very reason why it failed
            request.args, request.kwargs = (), {}
    stored = reader.stored_error(failed)
    return request, reader.error_result(source), stored and stored.text
