"""Remote control of workers: `app.control`.

`control` gives orders and asks questions, `replies` holds what comes back, and `rate_limits` keeps the limits that the
store applies. `purging` empties queues, and spares what other notebooks sent.
"""
