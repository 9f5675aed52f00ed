from datetime import UTC, datetime, timedelta
from itertools import pairwise
from zoneinfo import ZoneInfo

import celery.schedules
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nbtasks import crontab
from nbtasks.exceptions import ConfigurationError
from nbtasks.schedule.crontabs import FIELDS
from nbtasks.schedule.rules import read_rule

seeded = settings(max_examples=150, derandomize=True, deadline=None, database=None)


def ticks(schedule, start, count, zone=UTC, **options):
    rule = read_rule(schedule, zone, **options)
    moment = rule.start(datetime.fromisoformat(start).replace(tzinfo=zone).timestamp())
    return [datetime.fromtimestamp(moment := rule.after(moment), zone) for _ in range(count)]


def patterns(name):
    field = FIELDS[name]
    number = st.sampled_from(field.values[:28])
    word = st.sampled_from([*map(str, field.values[:28]), *field.names])
    span = st.just("*") | st.builds("{}-{}".format, word, word)
    term = word | span | st.builds("{}/{}".format, span, st.integers(1, 9))
    return st.just("*") | number | st.sets(number, min_size=1) | st.lists(term, min_size=1, max_size=3).map(",".join)


@seeded
@given(st.tuples(*map(patterns, FIELDS)), st.datetimes(datetime(2030, 1, 1), datetime(2040, 1, 1)))
def test_a_crontab_means_what_it_does_in_celery(fields, start):
    start = start.replace(microsecond=0, tzinfo=UTC)
    ours = crontab(*fields)
    theirs = celery.schedules.crontab(*fields, nowfun=lambda: start, app=celery.Celery(set_as_current=False))
    assert [getattr(ours, name) for name in FIELDS] == [getattr(theirs, name) for name in FIELDS]
    try:
        expected = start + theirs.remaining_estimate(start)
    except RuntimeError:  # no such date
        return
    theirs.nowfun = None
    assert ticks(ours, start.isoformat(), 1) == ticks(theirs, start.isoformat(), 1) == [expected]


def test_a_crontab_wants_both_days_and_a_cron_string_either():
    def days(schedule):
        return [f"{tick:%a %d %b}" for tick in ticks(schedule, "2031-01-08", 2)]

    assert days(crontab(0, 0, day_of_week="friday", day_of_month=13)) == ["Fri 13 Jun", "Fri 13 Feb"]
    assert days(crontab.from_string("0 0 13 * fri")) == ["Fri 13 Jun", "Fri 13 Feb"]
    assert days("0 0 13 * fri") == ["Fri 10 Jan", "Mon 13 Jan"]


@pytest.mark.parametrize(
    ("schedule", "options", "expected"),
    [
        (90, {}, ["10:21:45", "10:23:15"]),
        ("90", {}, ["10:21:45", "10:23:15"]),
        (timedelta(hours=1), {}, ["11:20:15", "12:20:15"]),
        (timedelta(hours=1), {"relative": True}, ["11:00:00", "12:00:00"]),
        (celery.schedules.schedule(timedelta(minutes=5), relative=True), {}, ["10:25:00", "10:30:00"]),
        ("@hourly", {}, ["11:00:00", "12:00:00"]),
        ("*/20 * * * * *", {}, ["10:20:20", "10:20:40"]),
    ],
)
def test_every_form_of_schedule_is_read(schedule, options, expected):
    found = ticks(schedule, "2031-01-01T10:20:15", 2, ZoneInfo("Asia/Kolkata"), **options)
    assert [f"{tick:%T}" for tick in found] == expected


@pytest.mark.parametrize(
    "wrong", [0, -1, 1e99, float("nan"), True, None, "", "daily", "* * *", "61 * * * *", "0 0 30 2 *", [5]]
)
def test_what_is_no_schedule_is_refused(wrong):
    with pytest.raises(ConfigurationError, match="cron string"):
        read_rule(wrong, UTC)


@pytest.mark.parametrize("wrong", [24, "24", -1, "1-", "*/0", "", "1,,2", "mon", 1.5, None, []])
def test_a_crontab_names_the_field_that_is_wrong(wrong):
    with pytest.raises(ConfigurationError, match="hour must be numbers from 0 to 23"):
        crontab(hour=wrong)


def test_a_crontab_that_never_falls_is_refused():
    with pytest.raises(ConfigurationError, match=r"crontab\(day_of_month=31, month_of_year='apr'\)"):
        read_rule(crontab(day_of_month=31, month_of_year="apr"), UTC)


# Between them, changes at 0:00, 1:00, 2:00 and 2:45, of half an hour, an hour and two hours.
ZONES = ["Europe/Paris", "America/New_York", "America/Havana", "Australia/Lord_Howe", "Antarctica/Troll", "NZ-CHAT"]


@pytest.mark.parametrize("zone", [ZoneInfo(name) for name in ZONES], ids=ZONES)
def test_a_daily_job_falls_once_on_every_day_of_the_year(zone):
    for hour, minute in (0, 0), (0, 30), (1, 30), (2, 0), (2, 15), (2, 50), (3, 0):
        for schedule in crontab(minute, hour), f"{minute} {hour} * * *":
            found = ticks(schedule, "2030-12-31T12:00", 365, zone)
            assert [tick.timetuple().tm_yday for tick in found] == list(range(1, 366))
            assert sum((tick.hour, tick.minute) != (hour, minute) for tick in found) <= 1


@pytest.mark.parametrize("start", ["2031-03-29", "2031-10-25"])
@pytest.mark.parametrize("schedule", [crontab(minute="0,30"), "*/30 * * * *", 1800])
def test_a_job_for_every_hour_keeps_its_pace_through_a_clock_change(schedule, start):
    found = ticks(schedule, start, 150, ZoneInfo("Europe/Paris"))
    assert {later.timestamp() - earlier.timestamp() for earlier, later in pairwise(found)} == {1800}


@seeded
@given(st.sampled_from([700.1, "*/7 * * * *", "30 2 * * *", crontab("*/20", "1-3")]), st.integers(0, 4 * 86400))
def test_the_latest_missed_tick_is_the_one_that_stepping_finds(schedule, downtime):
    rule = read_rule(schedule, ZoneInfo("Europe/Paris"))
    due = tick = rule.after(datetime(2031, 10, 24, tzinfo=UTC).timestamp())
    while rule.after(tick) <= due + downtime:
        tick = rule.after(tick)
    assert rule.latest(due, due + downtime) == pytest.approx(tick, abs=1e-4, rel=0)
