"""A Django project of one app, whose three aliases all lead to the tests' PostgreSQL."""

import os

INSTALLED_APPS = ["tests.transactions.shop"]
DEFAULT_AUTO_FIELD = "django.db.models.AutoField"
DATABASES = {
    alias: {
        "ENGINE": "django.db.backends.postgresql",
        "HOST": "127.0.0.1",
        "PORT": os.environ["SHOP_PORT"],
        "NAME": "postgres",
        "USER": "postgres",
    }
    for alias in ("default", "archive", "audit")
}
NBTASKS_BEAT_SCHEDULE = {"ping": {"task": "shop.server_process", "schedule": 0.2}}
