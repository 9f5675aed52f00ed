import psycopg
import pytest

from tests.support.servers import PostgresServer


@pytest.fixture(scope="session")
def postgres():
    with PostgresServer() as server:
        with psycopg.connect(server.url) as connection:
            connection.execute(
                "create table orders (id serial primary key, item text unique deferrable initially deferred)"
            )
        yield server


@pytest.fixture
def django_project(postgres, monkeypatch):
    """Django, set up in this process, and named in the environment for the workers that a test starts."""
    import django
    from django.db import connections

    monkeypatch.setenv("SHOP_PORT", str(postgres.port))
    monkeypatch.setenv("DJANGO_SETTINGS_MODULE", "tests.transactions.shop.settings")
    django.setup()
    yield
    connections.close_all()


@pytest.fixture
def was_sent(app):
    return lambda handle: app._engine.connection.store.run(handle.id) is not None
