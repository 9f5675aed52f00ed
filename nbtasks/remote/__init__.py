"""Steps that run on another system, a Celery fleet or a Dask cluster. They wait in a reserved queue.

An integration implements `RemoteSystem`, and makes an `Attachment`. Its steps get to that queue because their tasks
have the base `tasks.remote.RemoteTask`, or through a `core.diversion.Diversion` of the app's own.

    protocol.py     what a system implements (submit, poll, cancel), and the updates that it reports
    attachment.py   keeps a dispatcher running on whichever store an app uses
    dispatcher.py   the threads that claim steps, renew their leases and talk to the system
    held.py         the steps that a dispatcher holds: submitting and cancelling them, and saving their outcomes
    step.py         one such step, and what each update means for it
    starts.py       telling a step that waits in the system from one that runs there
    submissions.py  which job each step became, kept in the store for the next dispatcher
    reconcile.py    catching up with revocations, resumes and dead dispatchers
    periodic.py     pacing for regular work
"""
