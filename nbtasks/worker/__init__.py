"""Workers: a supervisor, and the executor processes that it starts.

The supervisor
    supervisor    starts executors, enforces time limits and cleans up after the dead; `child` is one executor
    fleet         `nbtasks worker`; `local_main` and `local_supervisor` are an app's own workers
    outliving     finishes detached runs after the sender has gone; `idling` ends a worker that has nothing left to do
    housekeeping  heartbeats and expiry; `losses` takes back a dead executor's steps; `commands` obeys remote control
    endings       hands killed and lost steps to an executor, which tells their hooks and signals
    shared_steps  stops and buries an executor that runs several steps at once
    granting      gives executors room for steps that have needs, by the account and the rules of `allocation`
    backlogs      what waits in the lanes for needs
    launching     an executor's process, its `startup` message, its `scratch` files and its `lifeline`

An executor
    executor      claims steps, runs them and saves their outcomes; the `journal` keeps a batch safe
    sharing/      runs many steps at once, for tasks with `concurrency=`
    asking        asks its supervisor for room, before it claims a step that has needs
    step_setup    becomes as a step's sender was, with `modules`, `library_settings` and `environment`
    base_class    gives a local executor's apps the `Task` of the sender's
    main_module   stands in for the notebook's `__main__`, also in `spawned_children`
    output        what a step prints; `rich_output` and `figures` what it displays; `prompts` refuses input
    import_hooks  adapts a library when a step imports it
    memory        frees what steps leave; `blob_cache` keeps what they share; `peak_memory` measures each
    logs          a worker's own log
"""
