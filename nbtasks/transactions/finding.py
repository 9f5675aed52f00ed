"""Which open transaction a send on commit belongs to."""

import sys
from typing import Any

from nbtasks.transactions import dbapi
from nbtasks.transactions.sends import Enlist


def open_transaction(using: Any) -> Enlist | None:
    """None if there is no transaction, so that the send goes at once. A library is imported only if it is in use."""
    if any(kind.__module__.startswith("sqlalchemy.") for kind in type(using).__mro__):
        from nbtasks.transactions import sqlalchemy

        return sqlalchemy.open_transaction(using)
    if not isinstance(using, str):
        enlist = dbapi.open_transaction(using)
        if enlist or using is not None or "django.db" not in sys.modules:
            return enlist
    from nbtasks.transactions import django

    return django.open_transaction(using)
