"""Ships an order on a worker, describes it again as a test would, and prints both."""

import os

import django
from django.core.management import call_command
from django.test import override_settings

os.environ.setdefault("DJANGO_SETTINGS_MODULE", "site_config.settings")
django.setup()
call_command("migrate", run_syncdb=True, verbosity=0)

from orders.models import Order  # noqa: E402
from orders.tasks import describe, ship  # noqa: E402

order = Order.objects.create(item="lamp")
print((ship.s(order.id) | describe.s()).delay().get(timeout=60))
with override_settings(CELERY_TASK_ALWAYS_EAGER=True):
    print(describe.delay(order.id).get(timeout=60))
print(describe.delay(order.id).get(timeout=60))
