"""A group's members side by side: what each was given, what it recorded, and what it returned.

frames   `table()` and `metrics()`, from the members' `parameters`; `columns` builds the frame
curves   follows what steps record; `series` thins it out, and `chart` draws it
"""
