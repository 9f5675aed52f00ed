"""What surrounds each call into the SQLite store."""

import functools
from collections.abc import Callable
from typing import Any, Final, TypeVar, cast

from nbtasks.core.forks import no_fork
from nbtasks.store.contract import Store
from nbtasks.store.sqlite.errors import explain

# These sleep, and must not hold up a fork meanwhile. They make changes only through guarded methods.
SLEEPERS: Final = frozenset({"finish_and_claim", "wait", "wait_for_events", "sleep", "collect"})

Method = TypeVar("Method", bound=Callable[..., Any])
StoreClass = TypeVar("StoreClass", bound=type[Store])


def guarded(method: Method) -> Method:
    """No fork happens within the method, and it leaves no transaction open.

    A transaction cannot see to either itself: an interrupt can land just as its `__exit__` is entered.
    """

    @functools.wraps(method)
    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        with no_fork():
            try:
                return method(self, *args, **kwargs)
            except BaseException as error:
                self._database.roll_back()
                if isinstance(error, OSError) and error.errno:
                    raise explain(error, self._database.folder) from error
                raise

    return cast(Method, call)


def guard_contract(store: StoreClass) -> StoreClass:
    for name in Store.__abstractmethods__ - SLEEPERS:
        setattr(store, name, guarded(getattr(store, name)))
    return store
