"""An app for `nbtasks beat`. With DIE set, its scheduler is killed at that point of its third tick."""

import itertools
import os
import signal

from nbtasks import App
from nbtasks.runs.sender import Sender

app = App("project")


@app.task(bind=True)
def note(self):
    with open("ticks", "a") as file:
        file.write(f"{self.request.scheduled_at.timestamp()}\n")


app.add_periodic_task(0.1, note.s(), name="note", catch_up=True)  # on a busy machine a scheduler may be late

if point := os.environ.get("DIE"):
    submit, count = Sender.submit, itertools.count(1)

    def fatal_submit(sender, prepared):
        is_fatal = next(count) == 3
        if not is_fatal or point == "after sending":
            submit(sender, prepared)
        if is_fatal:
            os.kill(os.getpid(), signal.SIGKILL)

    Sender.submit = fatal_submit
