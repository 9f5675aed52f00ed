"""Steps that run on a Dask cluster. Each is a Dask task, which hands it to an executor beside the Dask worker.

In the sender
    workers    `DaskWorkers`, which a user holds
    system     the cluster as a `remote.protocol.RemoteSystem`: steps become Dask tasks
    jobs       what is known of each step that is out, and what a lost worker means for it
    cluster    the workers that there are, and why a step waits
    pacing     rate limits, as steps start
    server     answers the workers' requests
    access     which of the store's methods those may use

On a Dask worker, which must not import `nbtasks.app`: that watches imports, and the process is other people's too
    entry      the function of every Dask task
    host       one sender's supervisor and executors on this worker
    claims     the steps in hand, which those executors claim as from a store
    blobs      code and large values, fetched once
    link       the way to the sender

    messages   what the two sides send each other. It all goes through the scheduler
"""

from nbtasks.integrations.dask.workers import DaskWorkers

__all__ = ["DaskWorkers"]
