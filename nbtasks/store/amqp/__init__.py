"""Delivery through RabbitMQ, in front of a store that keeps the state.

- `store` announces ready steps and receives the announcements. `announcer` does so in the background.
- `broker` holds a process's connections: a `link` for each thread and one `publisher`, both built on `connection`.
- `messages` has what is published, and `foreign` protects other programs' messages.
- `url` reads the address, `errors` explains failures, and `outages` logs each once.
"""

from nbtasks.store.amqp.store import BrokeredStore

__all__ = ["BrokeredStore"]
