"""Delivery through RabbitMQ, in front of a store that keeps the state."""

from nbtasks.store.amqp.store import BrokeredStore

__all__ = ["BrokeredStore"]
