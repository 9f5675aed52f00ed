"""Steps that run on an existing Celery fleet, which needs nothing installed. Celery is never imported."""

from nbtasks.integrations.celery.errors import FleetError, FleetUnavailableError
from nbtasks.integrations.celery.fleet import CeleryFleet

__all__ = ["CeleryFleet", "FleetError", "FleetUnavailableError"]
