"""A supervisor's regular work: heartbeats, taking back the steps of lost workers, and expiry."""

import contextlib
import logging
import threading
import time
from collections.abc import Callable
from typing import Final

from nbtasks.exceptions import StoreError, StoreUnavailableError
from nbtasks.local.processes import WorkerConfig
from nbtasks.results import doubt, owners
from nbtasks.store.contract import Store
from nbtasks.worker.endings import Ending
from nbtasks.worker.supervising import losses

logger = logging.getLogger("nbtasks.worker")
BEATS_PER_LEASE: Final = 10
TIDY_TIME: Final = 0.1  # of the time between two beats, at most


class Housekeeper:
    """`after_beat` follows each heartbeat. `on_failure` is told of a store error that waiting cannot cure, which ends
    the housekeeping.
    """

    def __init__(
        self,
        store: Store,
        config: WorkerConfig,
        describe: Callable[[], str],
        holders: Callable[[], list[str]],
        after_beat: Callable[[], None],
        on_failure: Callable[[StoreError], None],
    ) -> None:
        self.store = store
        self.config = config
        self._describe = describe
        self._holders = holders
        self._after_beat = after_beat
        self._on_failure = on_failure
        self.endings: list[Ending] = []  # of steps that it took back; the supervisor takes them from here
        self._tidy_error = ""
        self._doubts = doubt.Reporter(store)
        self._wake = threading.Event()
        self._stopped = False
        self._renewed: set[str] = set()  # the holders of the last heartbeat
        self._last_beat = self._in_touch_since = 0.0
        self._thread = threading.Thread(target=self._work, daemon=True)

    def start(self) -> None:
        self._thread.start()

    def beat_now(self) -> None:
        self._wake.set()

    def stop(self) -> None:
        self._stopped = True
        self._wake.set()
        self._thread.join(1)
        with contextlib.suppress(StoreError):
            for name in self.config.name, *self._renewed:
                self.store.retire(name)

    def _work(self) -> None:
        away = False
        while not self._stopped:
            self._wake.clear()
            try:
                self._round()
                if away:
                    logger.warning("The store is back.")
                away = False
            except StoreUnavailableError as error:
                if not away:
                    logger.warning("%s Waiting for it.", error)
                away = True
            except StoreError as error:
                self._on_failure(error)
                return
            except Exception:
                logger.exception("Housekeeping failed, and will be tried again.")
            self._wake.wait(self.config.lease / BEATS_PER_LEASE)

    def _round(self) -> None:
        store, lease = self.store, self.config.lease
        holders = self._holders()
        for buried in self._renewed.difference(holders):  # the last heartbeat may have crossed its retirement
            store.retire(buried)
        self._renewed = set(holders)
        store.heartbeat(self.config.name, self._describe(), holders, lease)
        self._after_beat()
        # After an outage or a laptop's sleep every lease looks expired, so others get one period to report.
        # This is the wall clock because the monotonic one stands still during a sleep.
        now = time.time()
        if not 0 <= now - self._last_beat < lease / 2:
            self._in_touch_since = now
        self._last_beat = now
        if now - self._in_touch_since >= lease:
            for expired in store.leases(expired=True):
                if time.time() - now > lease / 2:
                    return
                if expired.claims:
                    logger.warning("Executor %s was lost; its steps are taken back.", expired.holder)
                with contextlib.suppress(StoreUnavailableError):  # one paused run must not hold up the rest
                    self.endings.extend(losses.take_back(store, expired))
            self._doubts.report()
        until = time.monotonic() + TIDY_TIME * lease / BEATS_PER_LEASE
        while (store.drain() | self._tidy()) and time.monotonic() < until:
            pass

    def _tidy(self) -> bool:
        """No step waits for this, so an old run that cannot be deleted does not stop the worker."""
        try:
            return self.store.tidy(lambda owner: owners.is_gone(owner, self.store))
        except StoreUnavailableError:
            raise
        except StoreError as error:
            if str(error) != self._tidy_error:
                self._tidy_error = str(error)
                logger.error("Expired runs cannot be deleted. %s", error)
            return False
