"""Mail, for remote control."""

import time

from nbtasks.store.contract.mail import Mail
from nbtasks.store.sqlite.base import LONGEST_SLEEP, SQLiteBase


class SQLiteMail(SQLiteBase, Mail):
    """A collector leaves its port in `mail_waiters`, for posters to wake it."""

    def post(self, box: str, message: str) -> None:
        with self._change() as tx:
            tx.sql("INSERT INTO mail VALUES (NULL, ?, ?, ?)", (box, message, tx.now))
            tx.ports += [port for (port,) in tx.sql("SELECT port FROM mail_waiters WHERE box = ?", (box,)).fetchall()]

    def collect(self, box: str, timeout: float) -> list[str]:
        deadline, listening = time.monotonic() + timeout, None
        while True:
            session = self._database.session()
            if session is not listening:  # at first, and after the store was replaced
                waiter = box, session.port, self._clock() + timeout
                session.rows("INSERT OR REPLACE INTO mail_waiters VALUES (?, ?, ?)", waiter)
                listening = session
            if session.rows("SELECT 1 FROM mail WHERE box = ? LIMIT 1", (box,)):
                break
            left = deadline - time.monotonic()
            if left <= 0:
                return []
            session.sleep(min(left, LONGEST_SLEEP))
        rows = self._rows("DELETE FROM mail WHERE box = ? RETURNING key, message", box)
        return [message for _, message in sorted(rows)]
