"""A pytest plugin: fixtures for testing workflows on real workers."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from nbtasks.app import App


@pytest.fixture
def nbtasks_settings() -> dict[str, Any]:
    """Override this fixture to give `nbtasks_app` settings."""
    return {}


@pytest.fixture
def nbtasks_app(
    tmp_path_factory: pytest.TempPathFactory, nbtasks_settings: dict[str, Any], monkeypatch: pytest.MonkeyPatch
) -> Iterator["App"]:
    """An app with a store and local workers of its own. During the test, every app's sends go to it."""
    from nbtasks import engine
    from nbtasks.app import App
    from nbtasks.core import current

    app = App("test", set_as_current=False)
    app.conf.update(broker_url=None, result_backend=None, home=tmp_path_factory.mktemp("nbtasks"), worker_concurrency=2)
    app.conf.update(nbtasks_settings)
    monkeypatch.setattr(current, "latest_app", app)
    monkeypatch.setattr(engine, "test_engine", engine.engine_of(app))
    yield app
    app.close()
