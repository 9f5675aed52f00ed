"""A program that saves an order and sends on commit, for a test to kill or to freeze.

python -m tests.transactions.sender LIBRARY POSTGRES_URL ITEM LOG FATE
"""

import contextlib
import os
import signal
import sys

import psycopg

from nbtasks import App
from nbtasks.integrations.dbapi import transaction
from tests.support.tasks import mark


@contextlib.contextmanager
def with_psycopg(url, after_commit):
    class Connection(psycopg.Connection):
        def commit(self):
            super().commit()
            after_commit()

    with transaction(Connection.connect(url)) as connection:
        yield connection.execute, connection


@contextlib.contextmanager
def with_django(url, after_commit):
    import django
    from django.db import connection, transaction

    os.environ["DJANGO_SETTINGS_MODULE"] = "tests.transactions.shop.settings"
    os.environ["SHOP_PORT"] = psycopg.conninfo.conninfo_to_dict(url)["port"]
    django.setup()
    with transaction.atomic():
        transaction.on_commit(after_commit)
        yield connection.cursor().execute, None


@contextlib.contextmanager
def with_sqlalchemy(url, after_commit):
    from sqlalchemy import create_engine, event
    from sqlalchemy.orm import Session

    with Session(create_engine(url.replace("postgresql", "postgresql+psycopg", 1))) as session, session.begin():
        event.listen(session, "after_commit", lambda session: after_commit())
        yield session.connection().exec_driver_sql, session


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def main(library, url, item, log, fate):
    def fork_and_die():
        if os.fork():
            die()
        main(library, url, f"{item} of the child", log, "lives")
        os._exit(0)

    after_commit = {"dies after the commit": die, "forks and dies": fork_and_die}.get(fate, lambda: None)
    with globals()[f"with_{library}"](url, after_commit) as (execute, using):
        execute("insert into orders (item) values (%s)", (item,))
        mark.apply_on_commit((item, log), using=using, name=item)
        if fate == "dies in the transaction":
            die()


if __name__ == "__main__":
    app = App("project")
    main(*sys.argv[1:])
