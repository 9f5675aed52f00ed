import types
from datetime import timedelta, timezone

import pytest

from nbtasks import App
from nbtasks.exceptions import ConfigurationError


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
    shown = [repr(app), repr(app.conf), repr(app.address), app._repr_html_()]
    assert "localhost" in shown[0]
    assert not any("hunter2" in text for text in shown)


def test_a_backend_that_would_not_be_used_gives_a_warning():
    with pytest.warns(UserWarning, match="result_backend has no meaning"):
        assert make(broker="redis://localhost/3", backend="redis://localhost/4").address.backend.endswith("/3")
