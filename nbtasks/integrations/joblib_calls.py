"""A batch of joblib's calls as one step.

The functions are the step's code, so they travel as a task's does. Every argument is one of the step's own, so a large
one is stored once for all batches, and no call sees what another did to it.
"""

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import joblib

Delayed = tuple[Callable[..., Any], tuple[Any, ...], Mapping[str, Any]]  # what `joblib.delayed` makes


@dataclass
class OneCall:
    """Takes its function's own arguments. `nested` is the backend for a `Parallel` inside it."""

    function: Callable[..., Any]
    nested: Any

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        with joblib.parallel_config(backend=self.nested):
            return self.function(*args, **kwargs)


@dataclass(repr=False)
class Layout:
    """For each call of a batch: which function, how many positional arguments, and which keywords."""

    calls: list[tuple[int, int, tuple[str, ...]]]

    def __repr__(self) -> str:
        return f"‹{len(self.calls):,} calls›"


@dataclass
class ManyCalls:
    """Takes a layout and then all the calls' arguments, and returns the list of their values."""

    functions: list[Callable[..., Any]]
    nested: Any

    def __call__(self, layout: Layout, /, *arguments: Any) -> list[Any]:
        remaining, values = iter(arguments), []
        with joblib.parallel_config(backend=self.nested):
            for position, count, keywords in layout.calls:
                args = tuple(itertools.islice(remaining, count))
                kwargs = {keyword: next(remaining) for keyword in keywords}
                values.append(self.functions[position](*args, **kwargs))
        return values


class StepCall(NamedTuple):
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]


def as_one_step(batch: Sequence[Delayed], nested: Any) -> StepCall:
    if len(batch) == 1:
        [(function, args, kwargs)] = batch
        return StepCall(OneCall(function, nested), tuple(args), kwargs)
    functions: list[Callable[..., Any]] = []
    layout = Layout([])
    arguments: list[Any] = []
    for function, args, kwargs in batch:
        if not functions or function is not functions[-1]:
            functions.append(function)
        layout.calls.append((len(functions) - 1, len(args), tuple(kwargs)))
        arguments += (*args, *kwargs.values())
    return StepCall(ManyCalls(functions, nested), (layout, *arguments), {})
