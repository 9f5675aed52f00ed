"""Workers: a supervisor, and the executor processes that it starts."""
