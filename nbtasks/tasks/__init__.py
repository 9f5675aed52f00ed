"""Tasks: defining them, naming them, and getting their code to a worker.

task       the `Task` class; the engine's part of it is in `internals`, and its `options` have a table
shared     what `@shared_task` returns; `current_task` stands for the running task
models     `pydantic=True`
making     the decorator's work; `registry` and `naming` give each task its name, and `discovery` imports them
request    what a running task knows of its call; `retries` and `logs` serve it too
recording  `record()`; `recorder` takes an attempt's rows to the store
resources  `@resource`
shipping   by name or by value; `mentions` finds tasks that a step may send by name, and
               `receivers` refuses one that reads what a signal's receiver sets
files/     the files behind a step's result
remote     the base of tasks that run on another system
protocols  what a task needs of its app
"""
