"""Signatures, chains, groups and chords: values that say what to run. Nothing here sends or runs anything.

`base` is what every canvas can do, `signatures` is one call, and `composites` are chains, groups and chords. `nodes`
are the calls of a graph, and `inputs` finds them among arguments. `grids` has the combinations of `task.grid()`.
`options` checks what a send takes. `celery_form` reads and writes Celery's JSON, and `stored` rebuilds canvases from a
stored run. `protocols` says what a canvas needs of its tasks and its app, and `overrides` deals with a task's own
`apply_async`.
"""

from nbtasks.canvas.base import Canvas
from nbtasks.canvas.celery_form import signature
from nbtasks.canvas.composites import chain, chord, group
from nbtasks.canvas.signatures import Signature, is_call

__all__ = ["Canvas", "Signature", "chain", "chord", "group", "is_call", "signature"]
