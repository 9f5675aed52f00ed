"""Two projects that were written for Celery do the same with their imports changed."""

import contextlib
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import ROOT, eventually
from tests.support.servers import RedisServer


class Deployment:
    """A copy of a project that imports `library`, with its broker named in Celery's variables."""

    def __init__(self, library, project, folder, url):
        self.library = library
        self.folder = shutil.copytree(Path(__file__).with_name(project), folder / project)
        for file in self.folder.rglob("*.py"):
            file.write_text(re.sub(r"^from celery\b", f"from {library}", file.read_text(), flags=re.MULTILINE))
        self.environment = os.environ | {"PYTHONPATH": str(ROOT), "CELERY_BROKER_URL": url}
        self.environment["CELERY_RESULT_BACKEND"] = url
        self.environment.pop("DJANGO_SETTINGS_MODULE", None)

    @contextlib.contextmanager
    def worker(self, app, *options):
        usual = "-l INFO -c 1 -B -E --without-gossip --without-mingle -O fair".split()  # noqa: SIM905
        command = [sys.executable, "-m", self.library, "-A", app, "worker", *usual, *options]
        with subprocess.Popen(command, cwd=self.folder, env=self.environment) as self.process:
            try:
                yield
            finally:
                self.process.terminate()

    def visit(self):
        done = subprocess.run(
            [sys.executable, "visit.py"], cwd=self.folder, env=self.environment, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr
        return done.stdout.splitlines()

    def scheduled(self):
        file = self.folder / "scheduled.txt"
        return eventually(lambda: self.process.poll() is not None or (file.exists() and file.read_text()))


@pytest.fixture(params=["celery", "nbtasks"])
def deploy(request, tmp_path):
    with RedisServer() as server:
        yield lambda project: Deployment(request.param, project, tmp_path, server.url)


def test_a_flask_app_runs_its_tasks_and_its_schedule_in_its_context(deploy):
    site = deploy("flask_project")
    with site.worker("make_celery", "-Q", "celery,sums"):
        assert site.visit() == ["{'is_ready': True, 'value': '18 EUR'}"]
        assert site.scheduled() == "shop"


def test_a_django_project_runs_its_tasks_and_its_schedule_with_its_settings(deploy):
    site = deploy("django_project")
    with site.worker("site_config"):
        assert site.visit() == ["lamp shipped by a worker", "lamp shipped here", "lamp shipped by a worker"]
        assert site.scheduled() == "Asia/Tokyo"
