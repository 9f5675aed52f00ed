import subprocess
import sys
import threading

import psycopg
import pytest
from django.db import connections, transaction
from django.db.transaction import atomic
from django.test import TestCase

from nbtasks import signals
from nbtasks.exceptions import ConfigurationError
from nbtasks.tasks.discovery import set_up_django
from nbtasks.transactions.sends import SendAfterCommitError
from tests.support import eventually
from tests.support.kernels import Kernel
from tests.support.servers import RedisServer
from tests.support.tasks import add
from tests.support.workers import ROOT, Fleet

pytestmark = pytest.mark.usefixtures("django_project")


@pytest.fixture
def shop(django_project):
    from tests.transactions.shop import tasks

    return tasks


def test_delay_races_the_commit_and_delay_on_commit_does_not(make_app, shop):
    make_app()
    with atomic():
        order = shop.Order.objects.create(item="teapot")
        on_commit = shop.item_of.delay_on_commit(order.pk)
        with pytest.raises(shop.Order.DoesNotExist):
            shop.item_of.delay(order.pk).get(60)
    assert on_commit.get(60) == "teapot"


def test_using_picks_the_database_to_wait_for(app):
    with atomic():
        assert add.apply_on_commit((1, 1), using="audit").get(60) == 2
        with atomic("archive"):
            named, unnamed = add.apply_on_commit((2, 2), using="archive"), add.delay_on_commit(3, 3)
            assert named._reference.unsent
        assert named.get(60) == 4
        assert unnamed._reference.unsent
    assert unnamed.get(60) == 6


def test_with_no_using_it_waits_for_the_only_open_transaction(app):
    with atomic("archive"):
        handle = add.s(1).delay_on_commit(1)
        assert handle._reference.unsent
    assert handle.get(60) == 2


def test_with_several_open_and_none_the_default_it_asks_for_using(app):
    with atomic("archive"), atomic("audit"), pytest.raises(ConfigurationError, match=r"'archive' and 'audit'.*using="):
        add.delay_on_commit(1, 1)


def test_an_unknown_alias_is_refused_with_the_nearest(app):
    with pytest.raises(ConfigurationError, match="Did you mean 'archive'"):
        add.apply_on_commit((1, 1), using="archve")


def test_another_threads_transaction_holds_nothing_back(app):
    handles = []
    with atomic():
        (thread := threading.Thread(target=lambda: handles.append(add.delay_on_commit(1, 1)))).start()
        thread.join()
        assert handles[0].get(60) == 2


def test_manual_transaction_management_is_refused(app):
    transaction.set_autocommit(False)
    with pytest.raises(ConfigurationError, match="Autocommit is off"):
        add.delay_on_commit(1, 1)


@pytest.mark.parametrize("spoil", [lambda: transaction.set_rollback(True), connections.close_all])
def test_a_rollback_with_no_exception_drops_it_too(app, was_sent, spoil):
    with atomic():
        handle = add.delay_on_commit(1, 1)
        spoil()
    assert "rolled back" in handle._reference.unsent
    assert not was_sent(handle)


def test_sends_keep_their_place_among_the_hooks(app, was_sent):
    seen = []
    with atomic():
        transaction.on_commit(lambda: seen.append(was_sent(handle)))
        handle = add.delay_on_commit(1, 1)
        transaction.on_commit(lambda: seen.append(was_sent(handle)))
    assert seen == [False, True]


def test_another_hooks_error_does_not_lose_a_committed_send(app):
    with pytest.raises(ZeroDivisionError), atomic():
        transaction.on_commit(lambda: 1 / 0)
        handle = add.delay_on_commit(1, 1)
    assert handle.get(60) == 2


def test_with_the_broker_down_the_other_hooks_and_sends_still_run(make_app):
    with RedisServer() as redis:
        app = make_app(broker=redis.url, broker_connection_timeout=0.1)
        redis.kill()
        with pytest.raises(SendAfterCommitError) as raised, atomic():
            lost = add.delay_on_commit(1, 1)
            transaction.on_commit(redis.start)
            later = add.delay_on_commit(2, 2)
        assert [send.handle for send in raised.value.unsent] == [lost]
        assert app.runs() == [later]


def test_djangos_test_case_can_capture_and_run_a_send(app):
    with atomic():
        with TestCase.captureOnCommitCallbacks(execute=True) as callbacks:
            handle = add.delay_on_commit(1, 1)
        transaction.set_rollback(True)
    assert (len(callbacks), handle.get(60)) == (1, 2)


def test_an_eager_step_leaves_its_callers_transaction_alone(app, shop, monkeypatch):
    for signal in signals.task_prerun, signals.task_postrun:
        monkeypatch.setattr(signal, "receivers", {})
    set_up_django()
    with atomic():
        order = shop.Order.objects.create(item="sieve")
        assert shop.item_of.apply((order.pk,)).get() == "sieve"
    assert shop.Order.objects.filter(item="sieve").exists()


def test_a_worker_finds_the_projects_tasks_and_drops_stale_connections(postgres, tmp_path):
    with Fleet("sqlite", tmp_path) as fleet, psycopg.connect(postgres.url) as other:
        fleet.worker(app=None)
        app = fleet.app()
        first = app.send_task("shop.server_process").get(60)
        other.execute("select pg_terminate_backend(%s, 60000)", [first])
        assert app.send_task("shop.server_process").get(60) != first
        assert app.AsyncResult(app.send_task("shop._reference.place", ["mug"]).get(60)).get(60) == "mug"


def test_an_apps_module_can_name_the_settings_which_can_hold_the_schedule(tmp_path, monkeypatch):
    monkeypatch.delenv("DJANGO_SETTINGS_MODULE")
    with Fleet("sqlite", tmp_path) as fleet:
        fleet.worker("--beat", app="tests.transactions.shop.background")
        assert eventually(fleet.app().runs)[0].get(60) > 0


@pytest.mark.parametrize("imports", ["", "import django.db"])
def test_with_no_database_it_is_sent_at_once(monkeypatch, imports):
    monkeypatch.delenv("DJANGO_SETTINGS_MODULE")
    script = f"""{imports}
import sys, nbtasks, tests.support.tasks
nbtasks.App(task_always_eager=True)
print(tests.support.tasks.add.delay_on_commit(1, 1).get(), "django" in sys.modules)"""
    assert subprocess.check_output([sys.executable, "-c", script], cwd=ROOT, text=True) == f"2 {bool(imports)}\n"


def test_a_notebook_can_use_the_projects_models_in_its_tasks(monkeypatch, tmp_path):
    monkeypatch.delenv("DJANGO_SETTINGS_MODULE")
    with Kernel(tmp_path) as kernel:
        kernel.run("import nbtasks; app = nbtasks.App(worker_concurrency=1); app.task(lambda: 0).delay().get(60)")
        cell = kernel.run("""
import os, django
os.environ.update(DJANGO_SETTINGS_MODULE="tests.transactions.shop.settings", DJANGO_ALLOW_ASYNC_UNSAFE="true")
django.setup()
from django.db import transaction
from tests.transactions.shop.models import Order

@app.task
def shout(order):
    return Order.objects.get(pk=order).item.upper()

with transaction.atomic():
    handle = shout.delay_on_commit(Order.objects.create(item="jug").pk)
    display(handle)
""")
        assert "waits for the commit" in cell.html or "waits for the commit" in cell.text
        assert kernel.value("handle.get(60)") == "'JUG'"
