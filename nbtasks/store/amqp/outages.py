"""Saying once why steps wait."""

import logging

from nbtasks.exceptions import StoreError, StoreUnavailableError
from nbtasks.store.amqp.errors import BlockedError

logger = logging.getLogger("nbtasks.worker")


class OutageLog:
    """One line for each kind of error, until the work that it stopped has succeeded."""

    def __init__(self) -> None:
        self._logged: set[type[StoreError]] = set()

    def failed(self, error: StoreError) -> None:
        if type(error) in self._logged:
            return
        self._logged.add(type(error))
        if isinstance(error, BlockedError):
            logger.warning("%s Steps wait in the store until the alarm clears.", error)
        elif isinstance(error, StoreUnavailableError):
            logger.warning("%s Steps wait in the store until it is back.", error)
        else:
            logger.error("%s Steps wait in the store until that is fixed.", error)

    def succeeded(self) -> None:
        self._logged.clear()
