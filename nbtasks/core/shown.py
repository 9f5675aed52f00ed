"""What is shown in the place of a call's arguments, where it was sent with `argsrepr` or `kwargsrepr`."""

import ast
from collections.abc import Mapping, Sequence
from typing import Any


class Text:
    """Shows as it is, with no quotes."""

    def __init__(self, text: str) -> None:
        self._text = text

    def __repr__(self) -> str:
        return self._text


def shown_arguments(
    args: Sequence[Any], kwargs: Mapping[str, Any], argsrepr: str | None, kwargsrepr: str | None
) -> tuple[Sequence[Any], Mapping[str, Any]]:
    """A text that is the repr of a tuple, or of a dict, is taken apart, so that tables keep their columns."""
    if argsrepr is not None:
        given = _literal(argsrepr)
        args = tuple(given) if isinstance(given, tuple | list) else (Text(argsrepr),)
    if kwargsrepr is not None:
        given = _literal(kwargsrepr)
        has_keywords = isinstance(given, dict) and all(isinstance(key, str) for key in given)
        kwargs = given if has_keywords else {"kwargs": Text(kwargsrepr)}
    return args, kwargs


def _literal(text: str) -> Any:
    try:
        return ast.literal_eval(text)
    except (ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
        return None
