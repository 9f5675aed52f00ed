import pytest

from nbtasks import signals

WAYS = ("workers", "eager", "threads", "loop")


@pytest.fixture(params=WAYS)
def define(request, app):
    """As `app.task(bind=True)`, once for each way in which a step can be run."""
    app.conf.task_always_eager = request.param == "eager"

    def define(function=None, **options):
        if function is None:
            return lambda function: define(function, **options)
        if request.param == "threads":
            options.update(concurrency=4, threads=True)
        if request.param != "loop":
            return app.task(function, bind=True, **options)

        async def on_loop(self, *args, **kwargs):
            return function(self, *args, **kwargs)

        return app.task(on_loop, bind=True, concurrency=4, name=f"loop.{function.__name__}", **options)

    return define


@pytest.fixture
def connect():
    """Connects a receiver for one test."""
    connected = []

    def connect(name, receiver):
        connected.append((getattr(signals, name), receiver))
        getattr(signals, name).connect(receiver)

    yield connect
    for signal, receiver in connected:
        signal.disconnect(receiver)
