"""A worker's supervisor: the process that starts executors and watches over them. It runs no user's code.

supervisor    its loop, which keeps enough executors; start here. `child` is one executor
housekeeping  heartbeats and expiry
commands      obeys remote control
rescuing      frees a batch from its slow step
stopping      time limits, terminating, and handing a running step back
burial        settles a dead executor's steps, by the rules in `losses`
shared_steps  those two, for an executor that runs several steps at once
granting      gives executors room for steps that have needs, by the account and the rules of `allocation`
outliving     finishes detached runs after the sender has gone
idling        ends a worker that has nothing left to do
"""
