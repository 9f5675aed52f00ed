import json

import celery
import pytest
from kombu.utils.json import dumps

import nbtasks
from nbtasks.exceptions import CanvasError
from tests import tasks  # noqa: F401

FLOWS = {
    "signature": (lambda c, s: s("add", (1,), {"y": 2}, queue="q", countdown=0), 3),
    "chain": (lambda c, s: s("add", (1, 1)) | s("mul", (3,)) | s("add", (1, 1), immutable=True), 2),
    "group": (lambda c, s: c.group(s("add", (1, 1)), s("add", (2, 2))), [2, 4]),
    "chord": (lambda c, s: c.chord([s("add", (1, 1)), s("add", (2, 2)) | s("mul", (2,))], s("xsum")), 10),
    "chord in a chain": (lambda c, s: s("add", (1, 1)) | c.group(s("add", (1,)), s("mul", (5,))) | s("xsum"), 13),
    "errback": (lambda c, s: s("add", (1, 1)).on_error(s("identity")), 2),
}


@pytest.fixture
def celery_app():
    with celery.Celery(broker="memory://", backend="cache+memory://") as app:
        yield app


@pytest.mark.parametrize("flow", FLOWS)
@pytest.mark.parametrize("frozen", [False, True])
def test_what_celery_writes_runs_here(app, celery_app, flow, frozen):
    make, value = FLOWS[flow]
    theirs = make(celery, celery.signature)
    if frozen:
        theirs.freeze()
    assert nbtasks.signature(json.loads(dumps(theirs))).delay().get(60) == value


@pytest.mark.parametrize("flow", FLOWS)
def test_celery_reads_what_is_written_here(app, celery_app, flow):
    make, value = FLOWS[flow]
    written = json.loads(json.dumps(make(nbtasks, nbtasks.signature).to_dict()))
    theirs = celery.signature(written)
    assert theirs.subtask_type == written["subtask_type"]
    assert nbtasks.signature(json.loads(dumps(theirs))).delay().get(60) == value


def test_celerys_maps_and_chunks_are_read(app, celery_app):
    add = celery.signature("add")
    forms = celery.xstarmap(add, [(1, 2)]), celery.chunks(add, [(1, 2), (3, 4)], 1)
    assert [~nbtasks.signature(json.loads(dumps(form))) for form in forms] == [[3], [[3], [7]]]


def test_a_dict_that_is_no_signature_is_refused():
    with pytest.raises(CanvasError, match="not a signature"):
        nbtasks.signature({"name": "add"})
