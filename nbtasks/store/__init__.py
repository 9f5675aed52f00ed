"""Where runs, queues, results and events are kept.

- `contract/` says what a store does, and `records` has the values that go in and out.
- `sqlite/` and `redis/` are the two stores. `amqp/` puts RabbitMQ in front of either.
- `relay` stands for a store that is elsewhere, in an executor on a Dask worker.
- `opening` goes from an app's settings to an open store.
- `pieces`, `deferred` and `timers` are what both stores share about large work and about time.
"""
