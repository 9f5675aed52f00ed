"""Tasks that record metrics, for any app and for a fleet."""

import os

from nbtasks import record, shared_task
from tests.support import Gate


@shared_task(name="train", inputs=[])
def train(lr, depth=1, gate=None):
    for epoch in range(3):
        record(epoch=epoch, loss=lr / (epoch + 1))
    if gate:
        Gate(gate).wait()
    if lr < 0:
        raise ValueError("lr is negative")
    return {"score": lr * depth}


@shared_task(name="evaluate")
def evaluate(model, folds):
    record(accuracy=0.5)
    return model["score"] * folds


@shared_task(name="crash_once")
def crash_once(marker):
    record(loss=2)
    record(loss=1)
    if not os.path.exists(marker):
        open(marker, "w").close()
        os._exit(1)
