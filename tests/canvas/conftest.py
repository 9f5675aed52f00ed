import pytest


@pytest.fixture(params=["workers", "eager"])
def either(request, app):
    """The app, once with workers and once eager, since the two must agree."""
    app.conf.task_always_eager = request.param == "eager"
    return app
