"""Sending on commit with a plain DB-API connection: `with transaction(connection):`."""

from nbtasks.transactions.dbapi import transaction

__all__ = ["transaction"]
