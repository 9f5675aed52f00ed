"""The app that test workers load: the tasks of `tests.tasks`, and settings from the environment."""

import tests.tasks  # noqa: F401
from nbtasks import App

app = App("project", set_as_current=False)
