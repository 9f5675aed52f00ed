from pathlib import Path

from celery import current_app, shared_task

from orders.models import Order


@shared_task
def ship(order_id):
    Order.objects.filter(id=order_id).update(note=current_app.conf.CELERY_SHIPPING_NOTE)
    return order_id


@shared_task(bind=True)
def describe(self, order_id):
    order = Order.objects.get(id=order_id)
    return f"{order.item} {order.note} {'here' if self.request.is_eager else 'by a worker'}"


@shared_task
def report():
    Path("scheduled.txt").write_text(str(current_app.timezone))
