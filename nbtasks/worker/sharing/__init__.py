"""Steps that share an executor: the coroutines and threads of tasks with `concurrency=`.

An executor imports this only when it meets such a task.

session     claims steps, starts them and saves their outcomes, until none is left; start here
process     which tasks share, and the threads for them
step        one of those steps: its output, its clock, and what is to interrupt it
runner      from a claim to an outcome, as a coroutine
slices      knows whose code the event loop is running, and `generators` gives that step its random numbers
watchdog    enforces time limits and stops, also while the loop is blocked
"""
