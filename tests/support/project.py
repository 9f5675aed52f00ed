"""The app that test workers load: the tests' shared tasks, and settings from the environment."""

import os

import tests.support.canvas_tasks
import tests.support.tasks  # noqa: F401
from nbtasks import App

app = App("project", set_as_current=False)


@app.task(name="limited", rate_limit="1/h")
def limited(x):
    return x


@app.task(name="pid")
def pid():
    return os.getpid()


@app.task(name="a_set")
def a_set():
    return {1}


@app.task(name="devices", needs={"gpu": 1})
def devices():
    return os.environ.get("CUDA_VISIBLE_DEVICES")
