from celery import chord, states
from celery.result import AsyncResult
from flask import Blueprint, request

from shop import tasks

orders = Blueprint("orders", __name__)


@orders.post("/orders")
def place():
    result = chord(tasks.price.s(quantity) for quantity in request.json)(tasks.total.s())
    return {"id": result.id}


@orders.get("/orders/<id>")
def look_up(id):
    result = AsyncResult(id)
    value = result.get(timeout=60)
    return {"is_ready": result.state in states.READY_STATES, "value": value}
