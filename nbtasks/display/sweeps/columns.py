"""Values as the columns of a DataFrame, with no name used twice and no value changed by its column's type."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, Final, TypeVar

K = TypeVar("K", bound=Hashable)

EXACT_IN_A_FLOAT: Final = 2**53
LARGEST_INTEGER: Final = 2**63 - 1


def import_pandas(method: str) -> Any:
    try:
        import pandas
    except ImportError:
        raise ImportError(f"{method}() needs pandas. Install it with: pip install pandas") from None
    return pandas


def transposed(rows: Sequence[Mapping[K, Any]], keep_none: bool = False) -> dict[K, Any]:
    """A pandas Series for each key. With `keep_none`, None is a value, as in `max_depth=None`, and not a gap."""
    keys = dict.fromkeys(key for row in rows for key in row)
    columns = {}
    for key in keys:
        has_none = keep_none and any(row.get(key, key) is None for row in rows)
        columns[key] = series_of([row.get(key) for row in rows], as_objects=has_none)
    return columns


def series_of(values: list[Any], as_objects: bool = False) -> Any:
    """pandas alone would make floats of integers with a gap among them, and `depth=3.0` is not what was sent."""
    import numpy
    import pandas

    present = [value for value in values if value is not None]
    kinds = set(map(type, present))
    integers = [kind for kind in kinds if issubclass(kind, int | numpy.integer) and kind is not bool]
    if as_objects or not all(issubclass(kind, int | float | str | numpy.generic) for kind in kinds):
        return pandas.Series(numpy.fromiter(values, object, len(values)), dtype=object)
    has_gaps = len(present) < len(values)
    if has_gaps and kinds and kinds <= {bool, numpy.bool_}:
        return pandas.Series(values, dtype="boolean")
    if integers and (has_gaps or len(integers) < len(kinds)):
        whole = {int(value) for value in present if type(value) in integers}
        largest = max(map(abs, whole))
        if len(integers) == len(kinds) and largest <= LARGEST_INTEGER:
            return pandas.Series(values, dtype="Int64")
        if largest > EXACT_IN_A_FLOAT:
            return pandas.Series(values, dtype=object)
    return pandas.Series(values, dtype=None if values else object)


class ColumnNames:
    """The first to ask for a name gets it, and a later one gets it with its prefix."""

    def __init__(self) -> None:
        self._taken: set[str] = set()

    def take(self, name: str, prefix: str) -> str:
        while name in self._taken:
            name = f"{prefix}.{name}"
        self._taken.add(name)
        return name
