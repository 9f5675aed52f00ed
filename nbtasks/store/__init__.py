"""Where runs, queues, results and events live: one contract, and the stores that keep it."""
