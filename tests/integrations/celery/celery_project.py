"""A plain Celery project, which knows nothing of nbtasks. Only its workers import it."""

import os
import time

from celery import Celery
from celery.exceptions import Ignore
from kombu import Exchange, Queue

from tests.support import Gate, eventually

app = Celery("project", broker=os.environ["FLEET_BROKER"], backend=os.environ.get("FLEET_BACKEND"))
app.conf.update(
    task_queues=[
        Queue("celery", Exchange("celery"), "celery"),
        Queue("images", Exchange("media", "topic"), "image.#"),
        Queue("ranked", Exchange("ranked"), "ranked", max_priority=9),
    ],
    result_serializer=os.environ.get("FLEET_SERIALIZER", "json"),
    result_accept_content=["json", "pickle"],
    result_backend_transport_options={"global_keyprefix": os.environ.get("FLEET_PREFIX")},
)


class QuotaError(Exception):
    pass


def write(log, line):
    with open(log, "a") as file:
        file.write(f"{line}\n")


@app.task(name="add")
def add(x, y):
    return x + y


@app.task(name="echo")
def echo(*args, **kwargs):
    return [args, kwargs]


@app.task(name="images.resize")
def resize(path, width=800):
    return {"path": path, "bytes": width * len(path)}


@app.task(name="fail")
def fail(kind):
    raise {"key": KeyError("k"), "file": FileNotFoundError(2, "gone"), "own": QuotaError("over", 3)}[kind]


@app.task(name="needs")
def needs(path, log):
    write(log, "needs")
    with open(path) as file:
        return file.read()


@app.task(name="flaky", bind=True, max_retries=2)
def flaky(self, failures):
    if retries := self.request.retries:  # Celery sends the next try before it stores the last one's error
        eventually(lambda: str(self.AsyncResult(self.request.id).result) == f"try {retries - 1}")
    if retries < failures:
        raise self.retry(exc=ConnectionError(f"try {self.request.retries}"), countdown=0)
    return self.request.retries


@app.task(name="gated", bind=True)
def gated(self, x, gate):
    self.update_state(state="WORKING", meta={"current": 3, "total": 4, "status": "nearly", "id": self.request.id})
    Gate(gate).wait()
    return x


@app.task(name="mark", bind=True)
def mark(self, x, log):
    write(log, x)
    return self.request.id


@app.task(name="quiet", ignore_result=True)
def quiet(log):
    write(log, "quiet")


@app.task(name="vanish")
def vanish():
    raise Ignore


@app.task(name="sleep")
def sleep(seconds):
    time.sleep(seconds)


@app.task(name="request", bind=True)
def request(self):
    names = ("delivery_info", "expires", "timelimit", "nbtasks_step", "tenant")
    return {name: self.request.get(name) for name in names} | {"now": time.time()}


def plain(value):
    if isinstance(value, list):
        return [plain(item) for item in value]
    return "failure" if isinstance(value, str) and len(value) >= 36 else value


@app.task(name="node", bind=True)
def node(self, *given, spec, log):
    """The fleet's side of the random canvases."""
    write(log, spec["label"])
    if spec.get("retry") and not self.request.retries:
        raise self.retry(countdown=0)
    if spec.get("fail"):
        raise ValueError(spec["label"])
    return [spec["label"], plain(list(given))]
