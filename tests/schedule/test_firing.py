"""Schedulers stepped through time with an injected clock."""

import threading
from datetime import UTC, datetime, timedelta

import pytest

from nbtasks import chord, crontab, shared_task
from nbtasks.exceptions import CanvasError, ConfigurationError
from tests.schedule.conftest import fire, sent
from tests.support import Gate, eventually
from tests.support.servers import RedisServer
from tests.support.tasks import add, fail, gated, identity, xsum

on_both_stores = pytest.mark.parametrize("store_settings", ["sqlite", "redis"], indirect=True)


def times(app):
    return [tick[11:16] for tick in sent(app)]


@shared_task(bind=True)
def tick_of(self, *given):
    return self.request.scheduled_at


@pytest.fixture
def working_app(make_app, clock):
    app = make_app(worker_concurrency=1)
    app.schedule._clock = clock
    return app


def test_entries_in_every_form_run_with_fresh_ids(working_app, clock):
    app, frozen = working_app, add.s(1, 1)
    frozen.freeze()
    app.conf.timezone = "Asia/Tokyo"
    app.conf.beat_schedule = {
        "by name": {"task": "add", "schedule": 60.0, "args": [1], "kwargs": {"y": 2}, "options": {"queue": "low"}},
        "a task": {"task": tick_of, "schedule": crontab()},
    }
    app.add_periodic_task(timedelta(minutes=1), chord([frozen, add.s(2, 2)], xsum.s()), name="a chord")
    app.add_periodic_task("* * * * *", identity.s() | tick_of.s(), (1,), name="a chain")
    fire(app)
    for minute in 1, 2:
        clock.now += 60
        fire(app)
        tick = datetime(2031, 1, 1, 0, minute, tzinfo=UTC)
        values = {name: app.schedule[name].last_run.get(60) for name in app.schedule}
        assert values == {"by name": 3, "a task": tick, "a chord": 6, "a chain": tick}
    assert values["a task"].hour == 9
    assert app.schedule["by name"].last_run.queue == "low"
    assert len(set(app.runs())) == 8


@on_both_stores
def test_schedulers_that_race_fire_each_tick_once(clocked_app, clock):
    apps = [clocked_app() for _ in range(4)]
    for app in apps:
        app.add_periodic_task(60, add.s(1, 1), catch_up=True)
    fire(apps[0])
    clock.now += 50 * 60
    threads = [threading.Thread(target=fire, args=[app]) for app in apps]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert times(app) == [f"00:{minute:02}" for minute in range(1, 51)]


@pytest.mark.parametrize("schedule", [3600, "@hourly"])
@pytest.mark.parametrize(("catch_up", "expected"), [(False, ["03:00"]), (True, ["01:00", "02:00", "03:00"])])
def test_after_downtime_an_entry_fires_once_or_once_a_tick(clocked_app, clock, schedule, catch_up, expected):
    for moment in "00:00", "03:30":
        clock.set(f"2031-01-01T{moment}Z")
        (app := clocked_app()).add_periodic_task(schedule, add.s(1, 1), catch_up=catch_up)
        fire(app)
    assert times(app) == expected
    assert app.schedule["add(1, 1)"].next_at == datetime(2031, 1, 1, 4, tzinfo=UTC)


@pytest.mark.parametrize(
    ("start", "expected"),
    [
        ("2031-03-29T00:00Z", ["03-29T02:30:00+01:00", "03-30T03:00:00+02:00", "03-31T02:30:00+02:00"]),
        ("2031-10-25T00:00Z", ["10-25T02:30:00+02:00", "10-26T02:30:00+02:00", "10-27T02:30:00+01:00"]),
    ],
)
def test_daylight_saving_neither_skips_nor_doubles_a_daily_job(clocked_app, clock, start, expected):
    clock.set(start)
    app = clocked_app(timezone="Europe/Paris")
    app.add_periodic_task(crontab(minute=30, hour=2), add.s(1, 1))
    for _ in range(3 * 24 * 4):
        fire(app)
        clock.now += 900
    assert [tick[5:] for tick in sent(app)] == expected


def test_a_job_defined_in_the_repeated_hour_after_its_time_waits_for_tomorrow(clocked_app, clock):
    clock.set("2031-10-26T02:10+01:00")
    app = clocked_app(timezone="Europe/Paris")
    name = app.add_periodic_task("30 2 * * *", add.s(1, 1))
    fire(app)
    assert (sent(app), app.schedule[name].next_at.isoformat()) == ([], "2031-10-27T02:30:00+01:00")


def test_a_clock_that_is_set_back_repeats_no_tick(clocked_app, clock):
    (app := clocked_app()).add_periodic_task("@hourly", add.s(1, 1))
    for moment in "00:00", "01:00", "02:00", "00:30", "01:00", "02:00", "03:00":
        clock.set(f"2031-01-01T{moment}Z")
        fire(app)
    assert times(app) == ["01:00", "02:00", "03:00"]


def test_without_overlap_a_tick_is_skipped_while_the_last_run_is_going(working_app, clock, tmp_path):
    app, gate = working_app, Gate(tmp_path / "gate")
    name = app.add_periodic_task(60, identity.s(1) | gated.s(gate.path), overlap=False)
    for _ in range(4):
        fire(app)
        clock.now += 60
    assert app.schedule[name].outcome == "not finished; 2 skipped since"
    gate.open()
    app.schedule[name].last_run.get(60)
    fire(app)
    assert times(app) == ["00:01", "00:04"]


def test_catching_up_without_overlap_takes_the_missed_ticks_in_turn(clocked_app, clock):
    name = (app := clocked_app()).add_periodic_task(60, add.s(1, 1), catch_up=True, overlap=False)
    fire(app)
    clock.now += 180
    for count in 1, 2, 3:
        fire(app, app)
        assert times(app) == ["00:01", "00:02", "00:03"][:count]
        app.schedule[name].last_run.revoke()


def test_defining_a_name_again_replaces_the_entry(clocked_app, clock):
    app = clocked_app()
    for seconds, number in (600, 1), (600, 2), (60, 3), (60, 4):
        app.add_periodic_task(seconds, identity.s(number), name="job")
        fire(app)
        clock.now += 300
    assert list(app.schedule) == ["job"]
    assert times(app) == ["00:15"]  # a new rule starts from now, and an unchanged one keeps its place
    assert "identity(4)" in repr(app.schedule["job"].last_run)


def test_two_unnamed_entries_for_one_canvas_give_a_warning(clocked_app):
    (app := clocked_app()).add_periodic_task("0 9 * * *", add.s(1, 1))
    app.add_periodic_task("0 9 * * *", add.s(2, 2))
    with pytest.warns(UserWarning, match="name="):
        app.add_periodic_task("0 17 * * *", add.s(1, 1))
    assert list(app.schedule) == ["add(1, 1)", "add(2, 2)"]


@on_both_stores
def test_any_process_can_see_pause_resume_and_remove_an_entry(clocked_app, clock):
    beat, notebook = clocked_app(), clocked_app()
    beat.add_periodic_task("* * * * *", add.s(1, 1), name="job", catch_up=True)
    fire(beat)
    for steer in "pause", "pause", "resume", "resume", "remove":
        getattr(notebook.schedule, steer)("job")
        assert ("paused" in repr(notebook.schedule)) == (steer == "pause")
        clock.now += 60
        fire(beat)
    assert times(beat) == ["00:03", "00:04"]
    assert list(notebook.schedule) == []
    assert "removed" in repr(beat.schedule)
    with pytest.raises(LookupError, match="no entry 'job'"):
        notebook.schedule.pause("job")


def test_a_pause_outlasts_a_restart_and_a_removal_does_not(clocked_app, clock):
    entries = {name: {"task": "add", "schedule": 60, "args": (1, 1)} for name in ("paused", "removed")}
    fire(app := clocked_app(beat_schedule=entries))
    app.schedule.pause("paused")
    app.schedule.remove("removed")
    assert list(app.schedule) == ["paused"]
    app = clocked_app(beat_schedule=entries)
    for _ in range(2):
        clock.now += 60
        fire(app)
    assert [app.schedule[name].last_at for name in entries] == [None, datetime(2031, 1, 1, 0, 2, tzinfo=UTC)]


def test_the_table_has_the_last_outcome_and_the_next_time(working_app, clock, caplog):
    app = working_app
    app.add_periodic_task(60, add.s(1, 1), name="good")
    app.add_periodic_task("* * * * *", fail.s() | add.s(1), name="<b>bad</b>")
    app.add_periodic_task(60, "ad", name="typo")
    app.add_periodic_task(crontab(0, 7, "mon"), add.s(2, 2), name="weekly")
    assert app.schedule.table().rows[0][-1] == "Wed 2031-01-01 00:01:00 (no scheduler)"
    for _ in range(3):
        fire(app)
        clock.now += 60
    clock.now -= 60
    for run in app.runs():
        run.get(60, propagate=False)
    last, upcoming = "Wed 2031-01-01 00:02:00", "Wed 2031-01-01 00:03:00"
    typo = "not sent: NotRegistered: There is no task 'ad'. Did you mean 'add'?"
    assert app.schedule.table().rows == [
        ["good", "add(1, 1)", "every 1 min", last, "done", upcoming],
        ["<b>bad</b>", "fail() | add(1)", "* * * * *", last, "failed", upcoming],
        ["typo", "ad()", "every 1 min", last, typo, upcoming],
        ["weekly", "add(2, 2)", "crontab(minute=0, hour=7, day_of_week='mon')", "", "", "Mon 2031-01-06 07:00:00"],
    ]
    assert caplog.text.count("'typo' could not be sent") == 1
    assert "&lt;b&gt;bad" in app.schedule._repr_html_()


@pytest.mark.parametrize(
    ("form", "message"),
    [
        ({"task": "add"}, "no 'schedule'"),
        ({"task": "add", "schedule": 1, "catchup": True}, "Did you mean 'catch_up'"),
        ({"task": "add", "schedule": 1, "overlap": "never"}, "true or false"),
        ({"task": "add", "schedule": 1, "options": {"qeue": "a"}}, "Did you mean 'queue'"),
        ({"task": "add", "schedule": 1, "args": 5}, "must be a tuple"),
        ({"task": "add", "schedule": 1, "kwargs": [1]}, "must be dicts"),
        ({"task": print, "schedule": 1}, "signature"),
        ("add", "must be a dict"),
    ],
)
def test_a_wrong_entry_is_refused_by_name_when_it_is_set(clocked_app, form, message):
    with pytest.raises((ConfigurationError, CanvasError), match=f"entry 'job'.*{message}"):
        clocked_app().conf.beat_schedule = {"job": form}


def test_edits_in_place_are_followed_and_a_wrong_one_stops_no_other_entry(clocked_app, clock, caplog):
    app = clocked_app()
    app.conf.beat_schedule["wrong"] = {"task": "add"}
    app.conf.beat_schedule["job"] = {"task": "identity", "schedule": 60, "args": [1]}
    fire(app)
    app.conf.beat_schedule["job"]["args"] = [2]
    clock.now += 60
    fire(app)
    assert "identity(2)" in repr(app.schedule["job"].last_run)
    assert caplog.text.count("entry 'wrong'") == 1


def test_a_program_that_only_defines_a_schedule_runs_none(make_app, tmp_path):
    before = set(threading.enumerate())
    make_app(beat_schedule={"job": {"task": "add", "schedule": 1}}).add_periodic_task(1, add.s(1, 1))
    assert set(threading.enumerate()) <= before
    assert not (tmp_path / "home").exists()


def test_a_scheduler_waits_out_an_outage_of_the_store(make_app, clock, caplog):
    with RedisServer(append_only=True) as redis:
        app, stop = make_app(broker=redis.url, broker_connection_timeout=0.1), threading.Event()
        app.schedule._clock = clock
        name = app.add_periodic_task(0.1, add.s(1, 1), catch_up=True)
        (thread := threading.Thread(target=app.schedule.run, args=[stop])).start()
        try:
            eventually(lambda: app.schedule[name].has_scheduler)
            redis.kill()
            clock.now += 0.35
            eventually(lambda: "held up" in caplog.text)
            redis.start()
            eventually(lambda: len(sent(app)) >= 3)
        finally:
            stop.set()
            thread.join()
        assert len(sent(app)) == 3
        assert not app.schedule[name].has_scheduler
