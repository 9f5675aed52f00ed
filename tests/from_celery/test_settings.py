"""Celery's settings, checked against its own tables and its own app."""

import re
import types
import warnings
from datetime import UTC, datetime, timedelta

import celery
import pytest
import redis
from celery.app import defaults
from kombu import Queue
from kombu.transport.redis import Channel

from nbtasks import App, Celery, current_app
from nbtasks.core import celery_settings
from nbtasks.core.calls import read_call
from nbtasks.core.settings import NOT_IN_CELERY, OLD_NAMES, SETTINGS
from nbtasks.exceptions import ConfigurationError
from nbtasks.integrations.celery import CeleryFleet
from tests.support import ROOT, run_script
from tests.support.kernels import Kernel
from tests.support.servers import RedisServer, shared

pytestmark = pytest.mark.filterwarnings("error")
PAGE = (ROOT / "docs/from-celery.md").read_text()


def migrated(**settings):
    return Celery("shop", set_as_current=False, **settings)


def plain(**settings):
    return App("shop", set_as_current=False, **settings)


def test_each_of_celerys_settings_is_honoured_or_has_no_effect_or_is_refused():
    def classes(name):
        return (name in SETTINGS) + celery_settings.has_no_effect(name) + (name in celery_settings.REFUSED)

    assert [name for name in defaults.DEFAULTS if classes(name) != 1] == []
    assert SETTINGS.keys() - defaults.DEFAULTS.keys() == NOT_IN_CELERY
    assert [name for name in celery_settings.REFUSED if f"`{name}`" not in PAGE] == []


def test_celerys_defaults_all_load_and_are_those_of_a_migrated_app_but_for_the_listed_ones():
    ours = migrated().conf
    different = {name for name, value in defaults.DEFAULTS.items() if name in SETTINGS and ours[name] != value}
    assert different == {"result_expires", "task_serializer", "task_default_priority"}  # None is 0 on Redis
    with pytest.warns(UserWarning, match="no meaning") as warned:
        plain(**defaults.DEFAULTS)
    assert len(warned) == 1


def test_the_old_spellings_are_celerys():
    wanted = {old: new for new, old in defaults._TO_OLD_KEY.items() if new in SETTINGS | celery_settings.REFUSED}
    assert {old: OLD_NAMES.get(old) for old in wanted} == wanted


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("beat_scheduler", "django_celery_beat.schedulers:DatabaseScheduler"),
        ("beat_cron_starting_deadline", 0),
        ("broker_read_url", "amqp://other"),
        ("broker_vhost", "site-b"),
        ("broker_password", "hunter2"),
        ("broker_transport", "sqs"),
        ("task_annotations", {"*": {"rate_limit": "1/s"}}),
        ("task_acks_on_failure_or_timeout", False),
        ("task_inherit_parent_priority", True),
        ("task_queue_max_priority", 10),
        ("worker_direct", True),
        ("worker_disable_rate_limits", "yes"),
        ("worker_pool", "gevent"),
        ("broker_transport_options", {"sentinel_kwargs": {"password": "hunter2"}}),
        ("broker_transport_options", {"global_key_prefix": "a"}),
    ],
)
@pytest.mark.parametrize("make", [plain, migrated])
def test_a_setting_that_would_change_where_or_how_often_a_task_runs_is_refused(make, name, value):
    with pytest.raises(ConfigurationError, match=name) as raised:
        make(broker="amqp://host//", **{name: value})
    assert "hunter2" not in str(raised.value)


def test_such_a_setting_is_accepted_where_it_asks_for_what_happens_anyway():
    app = migrated(broker="amqp://ann:pw@host/a", broker_host="host", broker_vhost="a", worker_disable_rate_limits="no")
    assert app.conf.broker_vhost == "a"


@pytest.mark.parametrize("declared", [{"max_priority": 9}, {"queue_arguments": {"x-message-ttl": 1000}}])
def test_a_queue_that_rabbitmq_would_order_or_empty_is_refused(declared):
    for queues in [Queue("q", **declared)], {"q": declared}:
        with pytest.raises(ConfigurationError, match=r"Queue 'q' has .* cannot honour"):
            plain(task_queues=queues).router.explain("any")


def test_each_of_kombus_other_redis_options_is_named_in_the_warning():
    others = [name for name in Channel.from_transport_options if name != "global_keyprefix"]
    with pytest.warns(UserWarning, match="no meaning") as warned:
        plain(broker_transport_options=dict.fromkeys(others, 1))
    assert re.findall(r"\['(\w+)'\]", str(warned[0].message)) == others


def ctor_then_source(make):
    app = make(broker="redis://program", task_time_limit=2)
    app.conf.task_default_queue = "program"
    app.config_from_object({"broker_url": "redis://source", "task_default_queue": "source", "timezone": "Asia/Tokyo"})
    return app


def two_sources(make):
    app = make()
    app.config_from_object({"task_default_queue": "first"})
    app.config_from_object({"task_time_limit": 5})
    return app


def django_with_every_spelling(make):
    app = make()
    names = {"BROKER_URL": "redis://old", "CELERY_ALWAYS_EAGER": True, "CELERY_TASK_TIME_LIMIT": 1}
    names |= {"CELERYD_TASK_TIME_LIMIT": 2, "TIME_ZONE": "Asia/Tokyo", "task_default_queue": "plain"}
    app.config_from_object(types.SimpleNamespace(**names), namespace="CELERY")
    return app


def both_zones(make):
    return make(config_source={"CELERY_TIMEZONE": "Europe/Paris", "TIME_ZONE": "Asia/Tokyo"}, namespace="CELERY")


def all_of_flasks_configuration(make):
    app = make()
    app.conf.update({"DEBUG": True, "TIMEZONE": "Mars", "HOME": 1, "CELERY_ALWAYS_EAGER": True, "ONCE": {}})
    return app


@pytest.mark.parametrize("variable", [None, "CELERY_BROKER_URL", "CELERY_RESULT_BACKEND"])
@pytest.mark.parametrize(
    "configure", [ctor_then_source, two_sources, django_with_every_spelling, both_zones, all_of_flasks_configuration]
)
def test_a_migrated_app_ends_up_with_the_settings_that_celery_has(configure, variable, monkeypatch):
    monkeypatch.delenv("DJANGO_SETTINGS_MODULE", raising=False)
    if variable:
        monkeypatch.setenv(variable, "redis://environment")
    names = "broker_url result_backend task_default_queue task_time_limit task_always_eager timezone".split()  # noqa: SIM905
    with warnings.catch_warnings(action="ignore"):
        theirs = configure(lambda **given: celery.Celery(set_as_current=False, **given)).conf
        expected = [getattr(theirs, name) for name in names]
    ours = configure(migrated).conf
    assert [ours[name] for name in names] == expected


@pytest.mark.parametrize("make", [plain, migrated])
def test_a_projects_own_names_are_kept_and_a_likely_typo_is_told(make):
    app = make()
    app.config_from_object({"CELERY_BATCH": 50, "CELERY_FLOWER_URL": "/", "CELERY_ENABLED": 1}, namespace="CELERY")
    assert (app.conf.CELERY_BATCH, app.conf.get("batch"), app.conf.get("absent")) == (50, 50, None)
    for typo, meant in ("CELERY_TASK_ROUTE", "task_routes"), ("CELERY_TIME_ZONE", "timezone"):
        with pytest.warns(UserWarning, match=f"'{typo}' is no setting.*Did you mean '{meant}'"):
            app.config_from_object({typo: 1}, namespace="CELERY")


def test_a_configuration_that_is_refused_stays_refused(tmp_path, monkeypatch):
    (tmp_path / "refused_config.py").write_text("broker_url = 'redis://host'\nworker_direct = True")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("CELERY_CONFIG_MODULE", "refused_config")
    app = migrated()
    for _ in range(2):
        with pytest.raises(ConfigurationError, match="worker_direct"):
            app.send_task("add")


def test_a_part_of_celery_cannot_be_replaced():
    with pytest.raises(ConfigurationError, match="no 'loader' to replace"):
        migrated(loader="project:Loader", autofinalize=False)


def test_a_migrated_app_reads_an_eta_with_no_zone_as_utc(tmp_path):
    app = migrated(timezone="Asia/Tokyo", broker=f"sqlite:///{tmp_path}")
    app.send_task("add", (1, 2), eta=datetime(2100, 1, 1), expires=datetime(2100, 1, 2))
    [waiting] = app._engine.connection.store.runs(1)
    [step] = app._engine.connection.store.records(waiting.id, [0])
    assert [step.due, read_call(step.call).expires] == [
        datetime(2100, 1, day, tzinfo=UTC).timestamp() for day in (1, 2)
    ]
    app.close()


def test_schedules_in_each_machines_own_zone_are_refused():
    with pytest.raises(ConfigurationError, match="Name the zone"):
        migrated(enable_utc=False).add_periodic_task(60, "add")
    assert migrated(enable_utc=False, timezone="Asia/Tokyo").now().utcoffset() == timedelta(hours=9)


def test_an_eager_app_needs_no_broker_that_nbtasks_has():
    app = migrated(broker="memory://", backend="cache+memory://", task_always_eager=True)
    assert app.task(abs, name="abs").delay(-1).get() == 1


def test_current_app_stands_for_the_app_in_a_task_too(app):
    @app.task
    def name_of_app():
        return current_app.main

    assert (current_app(), current_app.conf, name_of_app.delay().get(60)) == (app, app.conf, "shared")


def test_djangos_overrides_take_effect_and_end(tmp_path):
    program = """
from django.conf import settings
from django.test import override_settings
from nbtasks import App

settings.configure(TIME_ZONE="Asia/Tokyo", CELERY_TASK_MAX_RETRIES=1)
app = App("site")
app.config_from_object("django.conf:settings", namespace="CELERY")

def show():
    print(app.conf.task_always_eager, app.conf.task_max_retries, app.timezone)

with override_settings(CELERY_TASK_ALWAYS_EAGER=True):  # the settings are first read in here
    show()
    with override_settings(CELERY_TASK_ALWAYS_EAGER=False, CELERY_TASK_MAX_RETRIES=2, TIME_ZONE="UTC"):
        show()
    show()
show()
"""
    done = run_script(tmp_path, program)
    shown = ["True 1 Asia/Tokyo", "False 2 UTC", "True 1 Asia/Tokyo", "False 1 Asia/Tokyo"]
    assert done.stdout.splitlines() == shown, done.stderr


# Celery's variables


@pytest.mark.parametrize("variable", ["CELERY_BROKER_URL", "CELERY_BROKER_WRITE_URL"])
def test_an_app_with_no_broker_does_not_run_tasks_here_when_celerys_variable_names_one(make_app, monkeypatch, variable):
    monkeypatch.setenv(variable, "sqlite:///elsewhere")
    absolute = make_app().task(abs, name="abs")
    for _ in range(2):
        with pytest.raises(ConfigurationError, match=f"{variable} is set.*nbtasks.Celery"):
            absolute.delay(-1)
    assert absolute.apply((-1,)).get() == 1
    if variable == "CELERY_BROKER_URL":
        assert make_app(broker_url=None, worker_concurrency=1).task(abs, name="abs").delay(-1).get(60) == 1


def test_an_app_that_drives_a_celery_fleet_keeps_its_local_workers(make_app, monkeypatch):
    url = shared(RedisServer).url
    monkeypatch.setenv("CELERY_BROKER_URL", url)
    app = make_app(worker_concurrency=1)
    CeleryFleet(app, broker=url, backend=url)
    assert app.task(abs, name="abs").delay(-1).get(60) == 1


def test_a_notebook_keeps_its_local_workers_beside_celerys_variable(tmp_path, monkeypatch):
    monkeypatch.setenv("CELERY_BROKER_URL", f"sqlite:///{tmp_path / 'fleet'}")
    with Kernel(tmp_path) as kernel:
        kernel.run("%load_ext nbtasks\napp.conf.worker_concurrency = 1\nown = App('own', worker_concurrency=1)")
        values = kernel.value("[each.task(lambda: 1, name='one').delay().get(60) for each in (app, own)]")
    assert (values, (tmp_path / "fleet").exists()) == ("[1, 1]", False)


def test_a_migrated_app_takes_one_broker_from_celerys_variables(monkeypatch):
    monkeypatch.setenv("CELERY_BROKER_READ_URL", "redis://one")
    with pytest.raises(ConfigurationError, match="differ"):
        migrated()
    monkeypatch.setenv("CELERY_BROKER_WRITE_URL", "redis://one")
    assert migrated(broker="redis://program").conf.broker_url == "redis://one"
    monkeypatch.setenv("NBTASKS_BROKER_URL", "redis://own")
    assert migrated(broker="redis://program").conf.broker_url == "redis://own"


# global_keyprefix


def test_two_sites_on_one_redis_share_no_key_and_no_task(make_fleet):
    with RedisServer() as server, redis.Redis.from_url(server.url) as client:
        options = [f'{{"global_keyprefix": "{site}:"}}' for site in "ab"]
        with make_fleet(redis=server, key_prefix=None, broker_transport_options=options[0]) as a:
            b = make_fleet(redis=server, key_prefix=None, broker_transport_options=options[1])
            a.worker()
            waiting = b.app().send_task("add", [1, 1])
            assert a.app().send_task("add", [1, 2]).get(60) == 3
            assert (waiting.state, b.names(), len(b.app().runs())) == ("PENDING", [], 1)
            assert {key.partition(b"/")[0] for key in client.scan_iter()} == {b"a:nbtasks:", b"b:nbtasks:"}
            assert client.pubsub_channels() == []


def test_a_backends_prefix_keeps_sites_apart_behind_rabbitmq():
    urls = {"broker": "amqp://host/a", "backend": "redis://host"}
    assert plain(**urls, result_backend_transport_options={"global_keyprefix": "a_"})._engine.address.prefix == (
        "a_nbtasks"
    )


def test_runs_that_were_stored_while_the_prefix_was_ignored_are_told_of(make_fleet):
    fleet = make_fleet()
    left = fleet.app().send_task("add", [1, 2])
    key = f"{fleet.settings['key_prefix']}:/format"
    prefixed = {"broker_transport_options": {"global_keyprefix": "site:"}}
    with redis.Redis.from_url(shared(RedisServer).url) as client:
        client.set(key, 1)
        for _ in range(2):
            with pytest.warns(UserWarning, match="also has runs under"):
                assert fleet.app(**prefixed).runs() == []
        assert client.get(key) == b"1"
    assert fleet.app().runs() == [left]
    assert fleet.app(**prefixed).runs() == []  # they have been seen to, so it says no more


def test_a_tls_url_in_celerys_spelling_carries_a_task(make_app):
    with RedisServer(tls=True) as server:
        app = make_app(broker=f"{server.url}&ssl_cert_reqs=CERT_REQUIRED")
        assert app.send_task("add", [1, 2]).state == "PENDING"
