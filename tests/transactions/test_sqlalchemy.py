import asyncio

import pytest
from sqlalchemy import create_engine, event, text
from sqlalchemy.exc import IntegrityError, NoResultFound
from sqlalchemy.ext.asyncio import async_scoped_session, async_sessionmaker, create_async_engine
from sqlalchemy.orm import DeclarativeBase, Mapped, Session, mapped_column, scoped_session, sessionmaker

from nbtasks import shared_task
from nbtasks.exceptions import ConfigurationError, NotSentError
from nbtasks.transactions.sends import SendAfterCommitError
from tests.support.tasks import add


class Base(DeclarativeBase):
    pass


class Order(Base):
    __tablename__ = "orders"
    id: Mapped[int] = mapped_column(primary_key=True)
    item: Mapped[str]


@shared_task
def item_of(url, order):
    with Session(create_engine(url)) as session:
        return session.get_one(Order, order).item


@pytest.fixture
def url(postgres):
    return postgres.url.replace("postgresql", "postgresql+psycopg", 1)


@pytest.fixture
def session(url):
    with Session(engine := create_engine(url)) as session:
        yield session
    engine.dispose()


def test_delay_races_the_commit_and_apply_on_commit_does_not(app, url, session):
    session.add(order := Order(item="kettle"))
    session.flush()
    on_commit = item_of.apply_on_commit((url, order.id), using=session)
    with pytest.raises(NoResultFound):
        item_of.delay(url, order.id).get(60)
    session.commit()
    assert on_commit.get(60) == "kettle"


@pytest.mark.parametrize("ending", ["rollback", "close", "invalidate"])
def test_a_session_that_ends_without_a_commit_sends_nothing_later(app, session, was_sent, ending):
    session.execute(text("select 1"))
    outer = add.apply_on_commit((1, 1), using=session)
    session.begin_nested()
    inner = add.apply_on_commit((1, 1), using=session)
    getattr(session, ending)()
    session.execute(text("select 1"))
    session.commit()
    for handle in outer, inner:
        assert not was_sent(handle)
        with pytest.raises(NotSentError, match="rolled back"):
            handle.get()


def test_a_session_that_is_bound_to_one_connection_treats_each_commit_alike(app, session):
    with session.bind.connect() as connection, Session(connection) as bound:
        for _ in range(3):
            bound.add_all([Order(item="twin"), Order(item="twin")])
            handle = add.apply_on_commit((1, 1), using=bound)
            with pytest.raises(IntegrityError):
                bound.commit()
            bound.rollback()
            assert app.AsyncResult(handle.id).state == "UNKNOWN"


@pytest.mark.parametrize("at_flush", [False, True])
def test_the_send_is_in_the_store_by_the_time_of_the_commit(app, session, at_flush):
    handles, seen = [], []
    send = lambda *_: handles.append(add.apply_on_commit((1, 1), using=session))  # noqa: E731
    event.listen(session, "after_commit", lambda _: seen.append(app.AsyncResult(handles[0].id).state))
    session.add(Order(item=f"spoon {at_flush}"))  # so far it has no connection
    if at_flush:
        event.listen(session, "pending_to_persistent", send)
    else:
        send()
    session.commit()
    assert (seen, handles[0].get(60)) == (["PENDING"], 2)


def test_an_async_sessions_commit_after_a_caught_error_sends_nothing(app, url):
    async def main():
        async with async_sessionmaker(engine := create_async_engine(url))() as session:
            with pytest.raises(IntegrityError):
                await session.execute(text("insert into orders (id) values (null)"))
            handle = add.apply_on_commit((1, 1), using=session)
            await session.commit()
        await engine.dispose()
        return handle

    assert asyncio.run(main()).state == "REVOKED"


def test_a_commit_with_a_savepoint_still_open_sends(app, session):
    session.begin_nested()
    handle = add.apply_on_commit((1, 1), using=session)
    session.commit()
    assert handle.get(60) == 2


def test_a_send_from_a_flush_event_waits_for_the_commit(app, url, session):
    handles = []

    @event.listens_for(session, "pending_to_persistent")
    def announce(session, order):
        handles.append(item_of.apply_on_commit((url, order.id), using=session))

    session.add(Order(item="whisk"))
    session.commit()
    assert [handle.get(60) for handle in handles] == ["whisk"]


@pytest.mark.parametrize("listens_to", ["session", "class"])
def test_a_send_from_an_after_commit_listener_is_made(app, session, listens_to):
    handles = []
    with sessionmaker(session.bind)() as own:

        @event.listens_for(own if listens_to == "session" else type(own), "after_commit")
        def announce(session):
            handles.append(add.apply_on_commit((len(handles), 1), using=session))

        with own.begin():
            own.begin_nested().commit()
            assert handles[0].unsent
        own.begin().commit()
        own.begin_nested().commit()
        own.rollback()
    assert [handle.get(60) for handle in handles[:3]] == [1, 2, 3]
    assert handles[3].state == "REVOKED"


def test_a_session_that_was_given_the_info_of_another_sends_too(app, session):
    with session.begin():
        add.apply_on_commit((1, 1), using=session)
    with Session(session.bind, info=session.info) as other, other.begin():
        handle = add.apply_on_commit((1, 2), using=other)
    assert handle.get(60) == 3


def test_a_failed_send_stops_no_other_listener(app, session):
    heard = []
    taken = add.delay(1, 1)
    fixed = add.apply_async((1, 1), task_id=f"after {taken.id}")
    with pytest.raises(SendAfterCommitError), session.begin():
        add.apply_on_commit((1, 1), using=session, task_id=fixed.id)
        event.listen(session, "after_commit", lambda session: heard.append("commit"))
        event.listen(session, "after_transaction_end", lambda session, transaction: heard.append("end"))
    assert heard == ["commit", "end"]


def test_a_scoped_session_stands_for_its_session(app, session, was_sent):
    scoped = scoped_session(sessionmaker(session.bind))
    scoped.execute(text("select 1"))
    handle = add.apply_on_commit((1, 1), using=scoped)
    assert not was_sent(handle)
    scoped.commit()
    assert handle.get(60) == 2


@pytest.mark.parametrize("scoped", [False, True])
def test_an_async_session_sends_at_its_commit_and_drops_at_a_rollback(app, url, was_sent, scoped):
    async def main():
        make = async_sessionmaker(engine := create_async_engine(url))
        session = async_scoped_session(make, asyncio.current_task) if scoped else make()
        session.add(order := Order(item=f"ladle {scoped}"))
        await session.flush()
        kept = item_of.apply_on_commit((url, order.id), using=session)
        savepoint = await session.begin_nested()
        dropped = add.apply_on_commit((1, 1), using=session)
        await savepoint.rollback()
        assert not was_sent(kept)
        await session.commit()
        await engine.dispose()
        with pytest.raises(NotSentError, match="rolled back"):
            await dropped
        return await kept

    assert asyncio.run(main()) == f"ladle {scoped}"


def test_an_engine_or_a_connection_is_refused_in_favour_of_a_session(app, session):
    for wrong in session.bind, session.connection(), sessionmaker():
        with pytest.raises(ConfigurationError, match="must be a session"):
            add.apply_on_commit((1, 1), using=wrong)
