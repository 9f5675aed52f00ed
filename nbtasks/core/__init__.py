"""Plain values and pure functions, which every other part builds on.

plan         the flat graph of steps, and the rule by which one step's end reaches the next
calls        where a step's code is, and the options that only an executor reads
run_context  what a run remembers of where it was sent; `json_fields` writes both
ids          the ids of runs and steps
settings     an app's settings; `quantities` reads their sizes, times and rates
             `setting_sources` finds them in the environment and in a project, and `django_overrides` follows Django's
             `celery_settings` sorts those that only Celery has; `migrated_settings` are those of a `Celery(...)`
routing      which queue a step goes to; a `diversion` hands some queues to another system
current      the current app and request, and the one way up to the display
             `context_variables` sets one for a call, whatever interrupts it
joblib_hook  registers joblib's backend without importing joblib
credentials  finding and masking passwords and tokens
reprs        short texts for values; `tables` are rows that show as a table; `notices` tells the user one line
shown        what `argsrepr` and `kwargsrepr` put in the place of a call's arguments
completion   hiding the engine's names from tab completion
forks        locks that survive a fork
needs        what a step needs and a worker has, as amounts by name; `capacity` finds the latter
cpus         how many cores this process may use
"""
