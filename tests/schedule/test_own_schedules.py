"""Schedules with an `is_due` of their own."""

from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import celery.schedules
import pytest

from nbtasks import schedules
from nbtasks.exceptions import ConfigurationError
from tests.schedule.conftest import fire, sent

LIBRARIES = pytest.mark.parametrize("library", [schedules, celery.schedules], ids=["nbtasks", "celery"])


class Answers:
    def __init__(self, answer):
        self.answer = answer
        self.asked = []

    def is_due(self, last_run_at):
        self.asked.append(last_run_at.isoformat())
        return self.answer


def test_it_is_asked_when_it_said_to_and_fires_once_among_schedulers(clocked_app, clock):
    own = Answers((False, 60))
    apps = [clocked_app(timezone="Asia/Tokyo") for _ in range(2)]
    for app in apps:
        app.add_periodic_task(own, "add", (1, 2), name="own")
    fire(*apps)
    own.answer = True, 120
    for moment in "00:00:59", "00:01:00", "00:02:59", "00:03:00":
        clock.set(f"2031-01-01T{moment}Z")
        fire(*apps)
    assert sent(apps[0]) == ["2031-01-01T09:01:00+09:00", "2031-01-01T09:03:00+09:00"]
    assert own.asked == ["2031-01-01T09:00:00+09:00"] * 2 + ["2031-01-01T09:01:00+09:00"]
    assert apps[1].schedule["own"].next_at == datetime(2031, 1, 1, 0, 5, tzinfo=UTC)


@LIBRARIES
def test_a_crontab_that_overrides_is_due_keeps_its_times_in_the_apps_zone(clocked_app, clock, library):
    class NotOnTheSecond(library.crontab):
        def now(self):
            return datetime.fromtimestamp(clock(), self.tz)

        def is_due(self, last_run_at):
            return (False, 60) if self.now().day == 2 else super().is_due(last_run_at)

    app = clocked_app(timezone="Asia/Tokyo")
    app.add_periodic_task(NotOnTheSecond(minute=0, hour=10), "add", (1, 2))
    for moment in "01T09:00", "01T09:59", "01T10:00", "01T11:00", "02T10:00", "03T10:00":
        clock.set(f"2031-01-{moment}+09:00")
        fire(app)
    assert sent(app) == ["2031-01-01T10:00:00+09:00", "2031-01-03T10:00:00+09:00"]


@LIBRARIES
def test_a_nowfun_gives_a_crontab_its_zone_and_may_not_shift_it(clocked_app, library):
    app = clocked_app()
    in_tokyo = library.crontab(minute=0, hour=10, nowfun=lambda: datetime.now(ZoneInfo("Asia/Tokyo")))
    assert app.schedule[app.add_periodic_task(in_tokyo, "add")].next_at == datetime(2031, 1, 1, 1, tzinfo=UTC)
    with pytest.raises(ConfigurationError, match="not the time now"):
        app.add_periodic_task(library.crontab(nowfun=lambda: datetime.now(UTC) + timedelta(hours=1)), "add")


def test_one_that_fails_says_so_holds_up_no_other_and_goes_on_when_mended(clocked_app, clock, caplog):
    app, own = clocked_app(), Answers(True)
    app.add_periodic_task(own, "add", (1, 2), name="own")
    app.add_periodic_task(schedules.schedule("1min"), "add", (1, 2), name="other")
    for moment in "00:00", "00:01":
        clock.set(f"2031-01-01T{moment}Z")
        fire(app)
    assert "is_due must return" in app.schedule["own"].outcome
    assert (len(sent(app)), len(caplog.records)) == (1, 1)
    own.answer = True, 3600
    clock.set("2031-01-01T00:01:30Z")
    fire(app)
    assert app.schedule["own"].outcome == "not finished"


def test_it_can_be_paused_and_kept_from_overlapping_but_cannot_catch_up(clocked_app, clock):
    app = clocked_app()
    app.add_periodic_task(Answers((True, 60)), "add", (1, 2), name="own", overlap=False)
    for moment in "00:00", "00:01":
        clock.set(f"2031-01-01T{moment}Z")
        fire(app)
    app.schedule.pause("own")
    clock.set("2031-01-01T00:02Z")
    fire(app)
    assert (len(sent(app)), app.schedule["own"].outcome) == (1, "not finished; 1 skipped since")
    with pytest.raises(ConfigurationError, match="Drop catch_up"):
        app.add_periodic_task(Answers((True, 60)), "add", catch_up=True)
