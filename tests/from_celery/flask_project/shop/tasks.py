from pathlib import Path

from celery import shared_task
from celery.utils.log import get_task_logger
from flask import current_app

logger = get_task_logger(__name__)


@shared_task(bind=True, max_retries=2)
def price(self, quantity):
    if not self.request.retries:
        raise self.retry(countdown=0)
    logger.info("Pricing %d.", quantity)
    return 3 * quantity


@shared_task
def total(prices):
    return f"{sum(prices)} {current_app.config['CURRENCY']}"


@shared_task(ignore_result=True)
def count_stock():
    Path("scheduled.txt").write_text(current_app.name)
