import types
from datetime import UTC, timedelta, timezone

import pytest

from nbtasks import App, group
from nbtasks.exceptions import ConfigurationError
from nbtasks.schedule.rules import read_rule


def make(**settings):
    return App(set_as_current=False, **settings)


@pytest.mark.parametrize(
    ("variable", "typed", "value"),
    [
        ("WORKER_CONCURRENCY", " 4\r", 4),
        ("WORKER_CONCURRENCY", "", None),
        ("TASK_ACKS_LATE", "False", False),
        ("TASK_ALWAYS_EAGER", "yes", True),
        ("RESULT_EXPIRES", "none", None),
        ("BROKER_URL", '"redis://localhost"', "redis://localhost"),
        ("IMPORTS", "a.tasks, b.tasks", ("a.tasks", "b.tasks")),
        ("TASK_ROUTES", '{"a.*": "q"}', {"a.*": "q"}),
    ],
)
def test_every_setting_can_come_from_the_environment(monkeypatch, variable, typed, value):
    monkeypatch.setenv(f"NBTASKS_{variable}", typed)
    assert make().conf[variable.lower()] == value


def test_a_comment_that_an_env_file_left_on_a_value_is_refused(monkeypatch):
    monkeypatch.setenv("NBTASKS_KEY_PREFIX", "shop  # staging")
    with pytest.raises(ConfigurationError, match="NBTASKS_KEY_PREFIX seems to end in a comment"):
        make()
    monkeypatch.setenv("NBTASKS_KEY_PREFIX", "'shop #2'")
    conf = make(task_default_queue=" orders ").conf
    assert (conf.key_prefix, conf.task_default_queue) == ("shop #2", "orders")


def test_what_a_program_sets_wins_over_the_environment(monkeypatch):
    monkeypatch.setenv("NBTASKS_WORKER_CONCURRENCY", "4")
    assert make(worker_concurrency=1).conf.worker_concurrency == 1


def test_an_unknown_or_unusable_setting_names_the_fix(monkeypatch):
    with pytest.raises(ConfigurationError, match="Did you mean 'task_routes'"):
        make().conf.task_route = {}
    with pytest.raises(ConfigurationError, match="1 or more, not 0"):
        make(worker_concurrency=0)
    with pytest.raises(ConfigurationError, match="rediss://"):
        make(broker_use_ssl=True)
    monkeypatch.setenv("NBTASKS_BROKER", "x")
    with pytest.raises(ConfigurationError, match=r"Did you mean 'broker_url'.*NBTASKS_"):
        make()


def test_a_celery_configuration_loads_with_one_warning():
    module = types.SimpleNamespace(
        timedelta=timedelta,
        timezone=timezone,
        BASE_DIR="/srv",
        result_expires=timedelta(hours=1),
        worker_prefetch_multiplier=1,
        accept_content=["json"],
    )
    app = make()
    with pytest.warns(UserWarning, match="accept_content, worker_prefetch_multiplier") as warned:
        app.config_from_object(module)
    assert ([warning.filename for warning in warned], app.conf.result_expires) == ([__file__], 3600)
    app.config_from_object({"CELERY_TASK_DEFAULT_QUEUE": "q", "DEBUG": True}, namespace="CELERY")
    assert app.conf.task_default_queue == "q"


def test_passwords_and_the_secret_appear_in_no_repr():
    app = make(broker="redis://user:hunter2@localhost/0?password=hunter2", secret="hunter2")
    shown = [repr(app), repr(app.conf), repr(app._engine.address), app._repr_html_()]
    assert "localhost" in shown[0]
    assert not any("hunter2" in text for text in shown)


def test_a_backend_that_would_not_be_used_gives_a_warning():
    with pytest.warns(UserWarning, match="result_backend has no meaning"):
        assert make(broker="redis://localhost/3", backend="redis://localhost/4")._engine.address.backend.endswith("/3")


@pytest.mark.parametrize(
    ("variable", "typed", "value"),
    [
        ("MAX_VALUE_SIZE", "1GB", 1 << 30),
        ("MAX_VALUE_SIZE", "1.5 MiB", 3 << 19),
        ("MAX_VALUE_SIZE", "1e6", 1_000_000),
        ("MAX_OUTPUT_SIZE", "512k", 1 << 19),
        ("RESULT_EXPIRES", "1d", 86400),
        ("RESULT_EXPIRES", "2 Weeks", 14 * 86400),
        ("TASK_TIME_LIMIT", "1h30m", 5400),
        ("WORKER_LEASE", "2500 ms", 2.5),
    ],
)
def test_sizes_and_times_take_units(monkeypatch, variable, typed, value):
    monkeypatch.setenv(f"NBTASKS_{variable}", typed)
    assert make().conf[variable.lower()] == value


@pytest.mark.parametrize("typed", ["1 month", "1,5h", "h", "-1d", "1h 30", "1GB", "1:30"])
def test_a_time_that_could_be_misread_is_refused_with_examples(typed):
    with pytest.raises(ConfigurationError, match=r"'result_expires' must be .*'1h 30min'"):
        make(result_expires=typed)


def test_times_take_units_in_task_options_sends_schedules_and_waits(app):
    @app.task(time_limit="2min", rate_limit="24/day")
    def one():
        return 1

    assert (one.time_limit, one.s().set(countdown="1.5s", expires="1h").options) == (
        120,
        {"countdown": 1.5, "expires": 3600},
    )
    assert [member.options["countdown"] for member in group(one.s(), one.s()).skew("1min", step="30s")] == [60, 90]
    assert read_rule("5 min", UTC).text == "every 5 min"
    assert one.delay().get("1min") == 1


@pytest.mark.parametrize(
    "variable",
    ["SERVICE_HOST", "PORT", "PORT_80_TCP_ADDR", "BROKER_PORT", "REDIS_SERVICE_PORT_HTTP", "VERSION", "WORKER_IMAGE"],
)
@pytest.mark.filterwarnings("error")
def test_another_programs_variable_with_the_prefix_is_left_alone(monkeypatch, variable):
    before = make().conf.changed()
    monkeypatch.setenv(f"NBTASKS_{variable}", "10.0.0.1")
    assert make().conf.changed() == before


@pytest.mark.parametrize(
    ("variable", "meant"),
    [("BROKR_URL", "broker_url"), ("SECRET_KEY", "secret"), ("CONCURRENCY", "worker_concurrency")],
)
def test_a_near_miss_of_a_setting_in_the_environment_is_refused(monkeypatch, variable, meant):
    monkeypatch.setenv(f"NBTASKS_{variable}", "1")
    with pytest.raises(ConfigurationError, match=f"Did you mean '{meant}'"):
        make()
