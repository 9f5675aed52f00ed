"""Sending a run, and going on with one.

Sending
    sender             from a canvas to a stored run; start here
    compiler           from a canvas to a plan
    graph_compiler     the same for one with nodes, after `graph_survey`; `graph_starts` says when inputs may start
    snapshots          gives the plan its sender's snapshot and seeds
    publishing         tells `before_task_publish` and `after_task_publish` of each step
    scopes             keeps the limits of a notebook's own tasks apart from other notebooks'
    ticks              marks a run with the schedule entry that sent it, and names it by that
    extending          a group that its sender goes on adding members to
    exiting            a script waits at exit for what it sent

Resuming
    resuming           which steps run again, and what they then wait for
    staleness          a task as it is now, against what a finished step ran
    fixes              the same for the code inside arguments and results, which `stored_inputs` finds
    resumed_snapshots  the same for modules and settings
    changed_files      the same for the files in `step_files`
    notebooks          whether this notebook is the one that sent a run
    other_stores       where a run is, if it is not in this store
"""
