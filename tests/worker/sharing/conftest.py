import pytest

from nbtasks import App
from nbtasks.core import current


@pytest.fixture(scope="package")
def lone_app(private_home):
    app = App("sharing", worker_concurrency=1, set_as_current=False)
    yield app
    app.close()


@pytest.fixture
def app(lone_app):
    """With one executor, so that steps which run at once share it."""
    lone_app.set_current()
    yield lone_app
    current.latest_app = None
