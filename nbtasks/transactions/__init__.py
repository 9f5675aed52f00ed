"""Holding a send back until a database transaction has committed.

sends.py       a held send, and making all of a commit's
committing.py  storing them just before the commit, and what a failed commit makes of them
holds.py       the lease that tells a living sender's stored send from one in doubt
finding.py     which open transaction a send belongs to
dbapi.py       `transaction`, for a plain connection
django.py      Django's `atomic` blocks
sqlalchemy.py  SQLAlchemy's sessions
"""
