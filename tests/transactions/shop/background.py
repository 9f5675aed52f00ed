import os

from nbtasks import App

os.environ.setdefault("DJANGO_SETTINGS_MODULE", "tests.transactions.shop.settings")
app = App("project")
app.config_from_object("django.conf:settings", namespace="NBTASKS")
app.autodiscover_tasks()
