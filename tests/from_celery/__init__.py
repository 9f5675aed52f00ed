"""A project that comes from Celery: its names, settings, flags, hooks and signals keep their meanings."""
