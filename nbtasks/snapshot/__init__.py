"""A snapshot: what a step needs of its sender beside its code and arguments, as it was at the send.

    record     what a snapshot holds, and its stored form
    taking     taking one, at each send
    imported   the source of each of the user's modules, as this process imported it
    state      what a module's globals hold, and what has changed in them
    closures   a function's closure, as one more namespace in that
    registries what is registered with a `singledispatch` function, as one patch
    patches    those changes, in the form that travels
    patching   laying them over a fresh import
    modules    which of the user's modules a run's code can get to, and each as it is now
    libraries  the table of libraries' settings
    seeds      a seed for each step, from the global random generators

An executor takes a snapshot on in `nbtasks.worker.step_setup`.
"""
