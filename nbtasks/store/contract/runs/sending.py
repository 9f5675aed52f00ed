"""Writing runs, the steps that join them later, and their blobs."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

from nbtasks.core.plan import Plan
from nbtasks.store.records import Growth, NewRun


class Sending(ABC):
    """What a sender asks of a store, and a step that adds steps or stores large values."""

    @abstractmethod
    def submit(self, run: NewRun, plan: Plan) -> None:
        """Write a run and settle its steps that wait for nothing. It is seen whole or not at all.

        A run whose id is already there is left alone, except that a HELD one becomes ACTIVE. A fixed id that
        another run has raises `DuplicateIdError`, and nothing is sent.
        """

    @abstractmethod
    def reserve(self, run: str, count: int) -> int:
        """Give out `count` more step numbers and return the first."""

    @abstractmethod
    def stage(self, run: str, plan: Plan) -> None:
        """Write steps under reserved numbers as STAGED. An outcome's `Growth` makes them part of the run."""

    @abstractmethod
    def extend(self, run: str, plan: Plan, growths: Sequence[Growth]) -> bool:
        """Give more members to the join that is a run's head. If that has ended, it waits again.

        The plan has reserved numbers. `growths` divide it into members, in order, and are no more than a piece.
        They join the run all at once, and are logged as grown by NO_STEP. A repeat changes nothing.

        False if the run is CANCELLED or its head REVOKED: the steps then stay STAGED. Raises `UnknownResultError`.
        """

    @abstractmethod
    def withdraw(self, run: str, numbers: Sequence[int]) -> None:
        """As `revoke`, but a step that is STARTED or REPLACED is left to finish."""

    @abstractmethod
    def put_blobs(self, run: str, step: int, blobs: Mapping[str, Any]) -> None:
        """Keep blobs until that step's value is dropped or, with NO_STEP, for as long as the run.

        A blob given as None is one that the store should have already: `KeyError` if it does not.

        Here and in a plan, a store that is not `private` also takes objects with only `__len__` and `__bytes__`.
        It calls `bytes()` on those that it does not have yet, a few at a time.
        """
