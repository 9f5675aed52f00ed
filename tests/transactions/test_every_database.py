"""What holds for every way to have a transaction."""

import contextlib
import os

import numpy as np
import pytest

from nbtasks import chord, group
from nbtasks.exceptions import CanvasError, DuplicateIdError, EncodeError, NotSentError, StoreUnavailableError
from nbtasks.transactions.sends import SendAfterCommitError
from tests.support.servers import RedisServer
from tests.support.tasks import add, fail, identity, xsum
from tests.transactions.conftest import ON_POSTGRES


class Abort(Exception):
    pass


@contextlib.contextmanager
def rolled_back(db):
    with pytest.raises(Abort), db.atomic():
        yield
        raise Abort


def test_the_handle_has_its_id_at_once_and_its_value_after_the_commit(app, db, was_sent):
    with db.atomic():
        item = db.insert()
        handle = add.apply_on_commit((1, 1), using=db.using)
        given_id = handle.id
        assert handle.state == "PENDING"
        assert not was_sent(handle)
        with pytest.raises(NotSentError, match="add waits for the commit"):
            handle.get()
    assert db.committed(item)
    assert handle.get(60) == app.AsyncResult(given_id).get(60) == 2


def test_a_nested_send_waits_for_the_outermost_commit(app, db, was_sent):
    with db.atomic():
        with db.atomic(), db.atomic():
            item = db.insert()
            handle = add.apply_on_commit((1, 1), using=db.using)
        assert not was_sent(handle)
        assert not db.committed(item)
    assert handle.get(60) == 2


def test_an_outer_rollback_drops_what_an_inner_block_had_committed(app, db, was_sent):
    with rolled_back(db):
        with db.atomic():
            item = db.insert()
            handle = add.apply_on_commit((1, 1), using=db.using)
        assert "waits" in handle._reference.unsent
    with pytest.raises(NotSentError, match="rolled back"):
        handle.get()
    assert (handle.state, handle.ready()) == ("REVOKED", True)
    with db.atomic():
        assert add.apply_on_commit((2, 2), using=db.using)._reference.unsent
    assert not was_sent(handle)
    assert not db.committed(item)


def test_a_savepoints_rollback_drops_only_its_own_sends(app, db, was_sent):
    with db.atomic():
        kept, before = db.insert(), add.apply_on_commit((1, 1), using=db.using)
        with rolled_back(db):
            with db.atomic():
                deeper = add.apply_on_commit((2, 2), using=db.using)
            lost, inside = db.insert(), add.apply_on_commit((3, 3), using=db.using)
        with pytest.raises(NotSentError, match="rolled back"):
            inside.get()
        after = add.apply_on_commit((4, 4), using=db.using)
    assert (before.get(60), after.get(60)) == (2, 8)
    assert (was_sent(inside), was_sent(deeper)) == (False, False)
    assert (db.committed(kept), db.committed(lost)) == (True, False)


def test_outside_any_transaction_it_is_sent_at_once(app, db):
    with db.atomic():
        db.insert()
    assert add.apply_async_on_commit((1, 1), using=db.using).get(60) == 2


@pytest.mark.parametrize("db", ON_POSTGRES, indirect=True)
def test_a_commit_that_the_database_refuses_leaves_nothing_in_the_store(app, db):
    with pytest.raises(Exception, match="duplicate key"), db.atomic():
        db.insert(db.insert())
        handle = add.apply_on_commit((1, 1), using=db.using)
    assert "rolled back" in handle._reference.unsent
    assert app.AsyncResult(handle.id).state == "UNKNOWN"


@pytest.mark.parametrize("db", ["django", "sqlalchemy"], indirect=True)  # `transaction` raises; see test_dbapi.py
@pytest.mark.parametrize("sends_first", [True, False])
def test_a_commit_after_a_caught_error_is_a_rollback_and_sends_nothing(app, db, sends_first, caplog):
    with db.atomic():
        item = db.insert()
        handles = [add.apply_on_commit((1, 1), using=db.using)] if sends_first else []
        with pytest.raises(Exception, match="violates not-null"):
            db.execute("insert into orders (id) values (null)")
        handles.append(add.apply_on_commit((2, 2), using=db.using))
    assert not db.committed(item)
    assert {(handle.state, app.AsyncResult(handle.id).state) for handle in handles} == {("REVOKED", "UNKNOWN")}
    assert "rolls it back in place of the commit" in caplog.text


@pytest.mark.parametrize("db", ON_POSTGRES, indirect=True)
def test_an_error_that_a_savepoint_took_back_does_not_stop_the_send(app, db):
    with db.atomic():
        item, handle = db.insert(), add.apply_on_commit((1, 1), using=db.using)
        with pytest.raises(Exception, match="violates not-null"), db.atomic():
            db.execute("insert into orders (id) values (null)")
    assert (db.committed(item), handle.get(60)) == (True, 2)


def test_the_task_sees_its_arguments_as_they_were_at_the_call(app, db):
    numbers, large = [1, 2], np.zeros(100_000)
    with db.atomic():
        handle = identity.apply_on_commit(([numbers, large],), using=db.using)
        numbers.append(3)
        large += 1
    seen_numbers, seen_large = handle.get(60)
    assert (seen_numbers, seen_large.sum()) == ([1, 2], 0)


def test_a_bad_argument_raises_inside_the_transaction(app, db):
    with db.atomic():
        with pytest.raises(CanvasError, match="does not fit"):
            add.apply_on_commit((1,), using=db.using)
        with pytest.raises(EncodeError, match="cannot be sent"):
            identity.apply_on_commit(((n for n in [1]),), using=db.using)


def test_every_canvas_can_wait_for_a_commit(app, db, was_sent):
    canvases = [add.s(1), add.s(1) | add.s(1), group(add.s(1), add.s(2)), chord([add.s(1), add.s(2)], xsum.s())]
    with db.atomic():
        handles = [canvas.apply_on_commit((10,), using=db.using, priority=1) for canvas in canvases]
        assert not any(map(was_sent, handles))
    assert [handle.get(60) for handle in handles] == [11, 12, [11, 12], 23]


def test_an_eager_app_runs_the_task_at_the_commit(app, db):
    app.conf.update(task_always_eager=True, task_eager_propagates=True)
    with pytest.raises(ValueError, match="failed with"), db.atomic():
        fail.apply_on_commit(using=db.using)
        item, handle = db.insert(), add.apply_on_commit((1, 1), using=db.using)
        assert not handle.ready()
    assert (handle.result, db.committed(item)) == (2, True)


def test_one_send_that_is_refused_does_not_stop_the_others(app, db):
    taken = add.apply_async((1, 1), task_id=os.urandom(6).hex())
    with pytest.raises(SendAfterCommitError) as raised, db.atomic():
        refused = add.apply_on_commit((2, 2), using=db.using, task_id=taken.id)
        later = add.apply_on_commit((3, 3), using=db.using)
    assert isinstance(raised.value.__cause__, DuplicateIdError)
    assert [send.handle for send in raised.value.unsent] == [refused]
    assert later.get(60) == 6


def test_with_the_broker_down_the_error_carries_what_to_send_again(make_app, db):
    with RedisServer() as redis:
        app = make_app(broker=redis.url, broker_connection_timeout=0.1)
        redis.kill()
        with pytest.raises(SendAfterCommitError, match="has committed, but add; add could not") as raised, db.atomic():
            item = db.insert()
            handles = [add.apply_on_commit((n, n), using=db.using) for n in (1, 2)]
        assert isinstance(raised.value.__cause__, StoreUnavailableError)
        assert db.committed(item)
        with pytest.raises(NotSentError, match="could not be sent"):
            handles[0].get()
        with pytest.raises(SendAfterCommitError):
            raised.value.send_again()
        redis.start()
        assert raised.value.send_again() == raised.value.send_again() == handles
        assert sorted(run.id for run in app.runs()) == sorted(handle.id for handle in handles)
        assert [handle.state for handle in handles] == ["PENDING", "PENDING"]
        with db.atomic():
            assert db.insert()
