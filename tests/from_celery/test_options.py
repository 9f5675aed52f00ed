"""Options of tasks and sends, and the request."""

import os
import time
from datetime import UTC, datetime, timedelta

import pydantic
import pytest

from nbtasks import Task, current_task, group, record
from nbtasks.display.step_arguments import ArgumentNames
from nbtasks.exceptions import CanvasError, ConfigurationError, EncodeError, TimeLimitExceeded, WorkerLostError
from tests.support import ended, eventually, in_cell
from tests.support.tasks import add, fail


def test_none_follows_the_setting_and_zero_lifts_it(app):
    unset, limited = type("Unset", (Task,), {"time_limit": None}), type("Limited", (Task,), {"time_limit": 99})
    tasks = [
        app.task(lambda: time.sleep(60), time_limit=None),
        app.task(abs, base=unset),
        app.task(len, base=limited, time_limit=None),
        app.task(max, time_limit=0),
    ]
    app.conf.task_time_limit = 0.1
    assert [task.time_limit for task in tasks] == [0.1, 0.1, 0.1, 0]
    assert app.task(min, acks_late=None).acks_late is True
    with pytest.raises(TimeLimitExceeded):
        tasks[0].delay().get(60)


def test_a_soft_time_limit_above_the_hard_one_is_refused(app):
    with pytest.raises(ConfigurationError, match="above its time_limit"):
        app.task(abs, soft_time_limit=2, time_limit=1)
    with pytest.raises(ConfigurationError, match="above its time_limit"):
        add.apply_async((1, 2), soft_time_limit=2, time_limit=1)
    patient = app.task(abs, soft_time_limit=100)
    assert patient.apply([-1], time_limit=50).get() == 1
    app.conf.task_time_limit = 50
    with pytest.raises(ConfigurationError, match="above its time_limit"):
        patient.delay(-1)


def test_reject_on_worker_lost_false_means_one_start(app, log):
    @app.task(acks_late=True, reject_on_worker_lost=False)
    def fatal():
        log.add("started")
        os._exit(1)

    with pytest.raises(WorkerLostError):
        fatal.delay().get(60)
    assert log.lines() == ["started"]


def test_an_option_that_would_deliver_a_failed_step_again_is_refused(app):
    assert app.task(abs, acks_on_failure_or_timeout=True)(-1) == 1
    with pytest.raises(ConfigurationError, match="autoretry_for"):
        app.task(abs, acks_on_failure_or_timeout=False)


def test_an_eager_apply_async_takes_throw(app):
    assert isinstance(fail.apply_async(throw=True).get(60, propagate=False), ValueError)
    app.conf.task_always_eager = True
    for send in (fail.apply_async, group(fail.s()).apply_async):
        with pytest.raises(ValueError):
            send(throw=True)
    app.conf.task_eager_propagates = True
    assert fail.apply_async(throw=False).failed()


def test_a_countdown_wins_over_an_eta(app):
    assert add.apply_async((1, 2), countdown=0.01, eta=datetime.now(UTC) + timedelta(days=1)).get(60) == 3


def test_celerys_lazy_option_leaves_the_method_alone(app):
    assert app.task(abs, lazy=False).lazy(-1).apply().get() == 1


def test_the_request_has_celerys_fields(define):
    @define(soft_time_limit=30)
    def probe(self):
        request = self.request
        request.update({"tenant": "acme"}, plan="free")
        return {
            "headers": (request.get("user"), request.user, request.get("app"), request.get("missing", 0)),
            "own": (current_task.request.tenant, request.get("plan")),
            "limits": (request.time_limit, request.soft_time_limit, request.timelimit),
            "id": request.correlation_id,
            "shadow": request.shadow,
            "eta": request.eta,
        }

    sent = datetime.now(UTC)
    run = probe.apply_async(headers={"user": "ada", "app": "web"}, time_limit=60, countdown=0.01, shadow="x")
    seen = run.get(60)
    assert datetime.fromisoformat(seen.pop("eta")) > sent
    assert seen == {
        "headers": ("ada", "ada", "web", 0),
        "own": ("acme", "free"),
        "limits": (60, 30, [60, 30]),
        "id": run.id,
        "shadow": "x",
    }
    assert probe.apply_async(headers={"user": None}).get(60)["eta"] is None


@pytest.mark.parametrize("name", ["retries", "expires", "callbacks", "errbacks", "chord", "chain"])
def test_a_change_to_the_request_that_would_have_no_effect_is_refused(app, name):
    change = app.task(lambda self: self.request.update({name: None}), bind=True)
    assert isinstance(change.apply().result, ConfigurationError | CanvasError)


def test_a_test_can_update_the_request_and_then_call_the_task(app):
    probe = app.task(lambda self, x: (self.request.id, self.request.retries, self.request.args), bind=True)
    probe.request.update(id="fixed", retries=2)
    assert probe(1) == ("fixed", 2, (1,))
    assert probe.apply([1]).get()[1] == 0


def test_current_task_is_the_innermost_task_also_in_a_cell(either, monkeypatch):
    source = """
from nbtasks import current_task
@task
def inner():
    return current_task.name
@task(cache=True, inputs=[])
def outer():
    return inner(), current_task.name, current_task.request.called_directly
"""
    cell = in_cell(either, source, monkeypatch)
    assert cell.outer.delay().get(60) == ("shared.inner", "shared.outer", False)
    assert ended(cell.outer.delay()).why().hit
    assert not current_task


def test_a_cached_result_is_not_given_for_other_headers(app):
    tenant = app.task(lambda self: self.request.get("tenant"), bind=True, cache=True, inputs=[])
    assert [tenant.apply(headers={"tenant": name}).get() for name in "ab"] == ["a", "b"]


@pytest.mark.parametrize("reprs", [("('ada', '***')", "{'pin': '***'}"), ("<hidden ***>", "***")])
def test_argsrepr_and_kwargsrepr_hide_the_arguments_wherever_a_call_is_shown(either, reprs):
    @either.task
    def login(user, password, pin):
        raise PermissionError(len(password + pin))

    options = {"argsrepr": reprs[0], "kwargsrepr": reprs[1]}
    password, pin = "-".join(["open", "sesame"]), str(4321 * 2) + "x"
    call = login.s("ada", password, pin=pin).set(**options)
    run = ended(group(call, call.clone()).delay())
    reader, step = run[0]._reference.reader, run[0]._reference.record
    error = run[0].result
    with pytest.raises(CanvasError) as misfit:
        login.apply_async((1, 2, password), {"pin": pin}, **options)
    shown = [
        *(repr(call), call._repr_html_(), run._repr_html_(), run.to_graphviz().source, reader.describe(step)),
        *(run.to_dataframe().to_csv(), run.table().to_csv(), str(error.__notes__), str(misfit.value)),
        str(ArgumentNames(reader, either.tasks).in_full(step, reader)),
    ]
    assert [text for text in shown if "***" not in text or password in text or pin in text] == []
    assert error.args == (16,)
    frame = error.__traceback__
    while frame:
        assert password not in str(frame.tb_frame.f_locals)
        frame = frame.tb_next


def test_argsrepr_hides_the_arguments_of_a_graphs_nodes_and_of_a_sweeps_members(either):
    @either.task
    def login(password, user=None, pin=None):
        record(tries=1)
        return [1, 2]

    @either.task
    def check(item, pin=None):
        raise PermissionError

    hidden, secret = {"argsrepr": "***", "kwargsrepr": "***"}, "-".join(["open", "sesame"])
    first = login.lazy(secret, pin=secret).set(**hidden)
    flows = [
        check.lazy(first),
        check.each(first, pin=secret).set(**hidden),
        group(login.lazy(first, user=user) for user in "ab"),
        login.grid(password=[secret], user=["a", "b"]).set(**hidden),
    ]
    for flow in flows:
        run = ended(flow.delay())
        shown = [repr(flow), flow._repr_html_(), repr(run), run._repr_html_(), run.to_dataframe().to_csv()]
        shown += getattr(run.result, "__notes__", [])
        if flow is not flows[0]:
            shown += [run.table().to_csv(), run.metrics().to_csv()]
        assert "***" in "".join(shown)
        assert [text for text in shown if secret in text] == []


def test_a_worker_logs_a_failure_among_throws_as_expected(make_fleet):
    fleet = make_fleet("sqlite")
    worker = fleet.worker()
    look_up = fleet.app().task(lambda key: {}[key], throws=[KeyError], name="look_up")
    assert type(look_up.delay("a").get(60, propagate=False)) is KeyError
    assert type(look_up.delay([]).get(60, propagate=False)) is TypeError
    eventually(lambda: "TypeError" in worker.log)
    expected, other = [line for line in worker.log.splitlines() if " failed " in line]
    assert ("INFO" in expected, "as expected" in expected, "ERROR" in other) == (True, True, True)


class Order(pydantic.BaseModel):
    count: int
    placed: datetime | None = None


class Login(pydantic.BaseModel):
    password: pydantic.SecretStr


@pytest.mark.parametrize("way", [{}, {"serializer": "json"}, {"concurrency": 2, "threads": True}], ids=str)
def test_pydantic_validates_arguments_and_dumps_the_result(either, way):
    @either.task(pydantic=True, **way)
    def merge(one: Order, other: "Order | None" = None, note: "Undefined" = "") -> Order:  # noqa: F821
        return Order(count=one.count + (other.count if other else 0), placed=one.placed)

    placed = datetime(2030, 1, 1)
    run = (merge.s({"count": "1"}, None) | merge.s(other=Order(count=2, placed=placed))).delay()
    assert run.get(60) == {"count": 3, "placed": None}
    assert merge.delay(Order(count=1, placed=placed)).get(60)["placed"] == "2030-01-01T00:00:00"
    assert merge({"count": 1}) == {"count": 1, "placed": None}
    assert "validation error" in str(merge.delay({"count": "many"}).get(60, propagate=False))


def test_pydantic_takes_its_options_on_an_async_task(either):
    @either.task(
        bind=True, pydantic=True, pydantic_strict=True, pydantic_dump_kwargs={"exclude_none": True}, concurrency=2
    )
    async def echo(self, order: Order) -> Order:
        return order

    assert echo.delay({"count": 1}).get(60) == {"count": 1}
    assert isinstance(echo.delay({"count": "1"}).get(60, propagate=False), pydantic.ValidationError)


def test_a_model_that_json_would_change_is_refused(app):
    @app.task(pydantic=True, serializer="json")
    def check(login: Login):
        return login.password.get_secret_value()

    with pytest.raises(EncodeError):
        check.delay(Login(password="secret"))
