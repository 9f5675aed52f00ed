"""Workers: a supervisor, and the executor processes that it starts.

The supervisor
    fleet         `nbtasks worker`; `local_main` and `local_supervisor` are an app's own workers
    supervising/  all that it does

Between the two
    launching     an executor's process, its `startup` message, its `scratch` files and its `lifeline`
    endings       killed and lost steps, handed to an executor so that it tells their hooks and signals
    backlogs      what waits in the lanes for needs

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
