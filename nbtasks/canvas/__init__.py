"""Signatures, chains, groups and chords: values that say what to run. Nothing here sends or runs anything."""

from nbtasks.canvas.base import Canvas
from nbtasks.canvas.celery_form import signature
from nbtasks.canvas.composites import chain, chord, group
from nbtasks.canvas.signatures import Signature

__all__ = ["Canvas", "Signature", "chain", "chord", "group", "signature"]
