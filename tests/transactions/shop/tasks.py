from django.db import connection, transaction

from nbtasks import shared_task
from tests.transactions.shop.models import Order


@shared_task(name="shop.item_of")
def item_of(order):
    return Order.objects.get(pk=order).item


@shared_task(name="shop.server_process")
def server_process():
    with connection.cursor() as cursor:
        return cursor.execute("select pg_backend_pid()").fetchone()[0]


@shared_task(name="shop._reference.place")
def place(item):
    with transaction.atomic():
        return item_of.delay_on_commit(Order.objects.create(item=item).pk).id
