"""A pytest plugin: fixtures for testing workflows on real workers."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from nbtasks.app import App


@pytest.fixture
def nbtasks_settings() -> dict[str, Any]:
    """The settings of `nbtasks_app`: none, until you override this fixture.

    Example:
        >>> import pytest
        >>> @pytest.fixture
        ... def nbtasks_settings():
        ...     return {"worker_concurrency": 4}
    """
    return {}


@pytest.fixture
def nbtasks_app(
    tmp_path_factory: pytest.TempPathFactory, nbtasks_settings: dict[str, Any], monkeypatch: pytest.MonkeyPatch
) -> Iterator["App"]:
    """An app with a store and two local workers of its own. During the test, every app's sends go to it.

    Args:
        tmp_path_factory: pytest's fixture, which gives the store's folder.
        nbtasks_settings: Settings to apply to the app.
        monkeypatch: pytest's fixture, which undoes the redirection after the test.

    Example:
        >>> def test_add(nbtasks_app):
        ...     assert add.delay(1, 2).get(timeout=10) == 3
    """
    from nbtasks import engine
    from nbtasks.app import App
    from nbtasks.core import current
    from nbtasks.results import detaching

    app = App("test", set_as_current=False)
    app.conf.update(broker_url=None, result_backend=None, home=tmp_path_factory.mktemp("nbtasks"), worker_concurrency=2)
    app.conf.update(nbtasks_settings)
    monkeypatch.setattr(current, "latest_app", app)
    monkeypatch.setattr(engine, "test_engine", engine.engine_of(app))
    yield app
    if not app.conf.broker_url:  # a detached run must not outlive its test
        detaching.cancel_detached(engine.engine_of(app).connection)
    app.close()
