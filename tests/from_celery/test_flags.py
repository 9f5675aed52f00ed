"""The options of `celery worker` and `celery beat`."""

import importlib

import pytest
from click.testing import CliRunner

from nbtasks.cli import main


@pytest.mark.parametrize("name", ["worker", "beat"])
def test_each_of_celerys_options_is_known_and_takes_a_value_if_it_does_there(name):
    def options(command):
        return {spelling: option.is_flag for option in command.params for spelling in option.opts}

    theirs = getattr(importlib.import_module(f"celery.bin.{name}"), name)
    assert options(theirs).items() - options(main.commands[name]).items() == set()


@pytest.mark.parametrize(
    ("words", "advice"),
    [
        ("worker -P gevent -c 500", "concurrency=100"),
        ("worker --time-limit 60", "task_time_limit"),
        ("worker --purge", "nbtasks purge"),
        ("worker --uid nobody", "systemd"),
        ("worker --autoscale many", "10,3"),
        ("beat -S django", "beat_schedule"),
    ],
)
def test_an_option_that_cannot_be_honoured_is_refused_with_what_to_do(words, advice):
    done = CliRunner().invoke(main, words.split())
    assert (done.exit_code, advice in done.output) == (2, True)


def test_a_worker_takes_the_harmless_options_and_includes_more_modules_than_its_program_does(make_fleet):
    fleet = make_fleet("sqlite")
    (fleet.folder / "shop.py").write_text("from nbtasks import Celery\napp = Celery('project', include=['json'])")
    words = "-E --without-mingle --without-heartbeat --pidfile= -P solo -I tests.support.tasks"
    worker = fleet.worker(*words.split(), app="shop", concurrency=3)
    assert fleet.app().send_task("add", [1, 2], queue="celery").get(60) == 3
    assert "with 1 executors" in worker.log
    assert "no effect: -E, --without-mingle, --without-heartbeat." in worker.log
