import pytest

from nbtasks import group
from nbtasks.exceptions import CanvasError, ConfigurationError, UnknownResultError
from nbtasks.results import listing
from tests.support import ended
from tests.support.tasks import add, fail


@pytest.mark.parametrize("kind", ["sqlite", "redis"])
def test_a_name_gives_its_newest_run_however_many_came_since(make_fleet, kind, monkeypatch):
    monkeypatch.setattr(listing, "PAGE", 4)
    app = make_fleet(kind).app()
    older = add.apply_async((1, 2), name="sweep [a]")
    newer = group(add.s(1, 2)).apply_async(name="sweep [a]", detach=True)
    other = add.apply_async((1, 2), name="sweep-b")
    older.revoke()
    for _ in range(10):
        add.delay(1, 2)
    runs = app.runs(3)
    assert (runs["sweep [a]"], type(runs["sweep [a]"])) == (newer, type(newer))
    assert ("sweep-b" in runs, "add" in runs, runs[0].id in runs, runs[:1]) == (True, False, True, [runs[0]])
    assert app.runs(name="sweep [a]") == [newer, older]
    assert app.runs(2, name="sweep*") == [other, newer]
    assert len(app.runs(name="add")) == 10
    assert app.runs(state="cancelled") == [older] == [app.runs(state="cancelled")["sweep [a]"]]
    with pytest.raises(UnknownResultError, match="no run named 'sweep-c'"):
        runs["sweep-c"]
    with pytest.raises(UnknownResultError, match="passes this list's filter"):
        app.runs(state="done")["sweep-b"]


def test_the_table_filters_by_the_states_that_it_shows(either):
    done, failed = ended(add.apply_async((1, 2), name="states")), ended(fail.apply_async(name="states"))
    assert either.runs(name="states", state="done")[0] == done
    assert either.runs(name="states", state="FAILURE")[0] == failed
    assert either.runs(name="states", state="running") == []
    assert "states" in repr(either.runs(state="failed"))
    with pytest.raises(ConfigurationError, match="one of running, interrupted"):
        either.runs(state="finished")


@pytest.mark.parametrize("name", ["", 52, "two\nlines", "x" * 256])
def test_a_name_must_be_short_text(app, name):
    with pytest.raises(ConfigurationError, match="Option 'name' must be"):
        add.apply_async((1, 2), name=name)


def test_a_part_of_a_run_cannot_be_named_or_detached(app):
    with pytest.raises(CanvasError, match="'detach' is for a whole run"):
        (add.s(1, 2).set(detach=True) | add.s(1)).delay()
    with pytest.raises(CanvasError, match="'name' is for a whole run"):
        add.apply_async((1, 2), link=add.s(1).set(name="callback"))
