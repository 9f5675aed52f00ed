"""Steps that run on an existing Celery fleet, which needs nothing installed. Celery is never imported.

fleet.py       `CeleryFleet`, which a user holds
tasks.py       a fleet's task, as a canvas sees it
watching.py    a handle on a task that someone else sent
system.py      the fleet as a `remote.protocol.RemoteSystem`
messages.py    a step as a Celery message
broker.py      the broker's connection and Celery's remote control; publishing.py puts messages on it
backend.py     the Redis result backend
workers.py     what the workers say of themselves, and whether a task can work there
errors.py      the fleet's errors, and its tasks' failures
"""

from nbtasks.integrations.celery.errors import FleetAccessError, FleetError, FleetUnavailableError
from nbtasks.integrations.celery.fleet import CeleryFleet

__all__ = ["CeleryFleet", "FleetAccessError", "FleetError", "FleetUnavailableError"]
