import os

from celery import Celery
from celery.schedules import schedule

os.environ.setdefault("DJANGO_SETTINGS_MODULE", "site_config.settings")

app = Celery("site_config")
app.config_from_object("django.conf:settings", namespace="CELERY")
app.autodiscover_tasks()


class UnlessClosed(schedule):
    def is_due(self, last_run_at):
        if os.path.exists("closed"):
            return False, 1
        return super().is_due(last_run_at)


@app.on_after_finalize.connect
def add_entries(sender, **kwargs):
    sender.add_periodic_task(UnlessClosed(0.2), sender.signature("orders.tasks.report"), name="report")
