"""The workers that a Dask cluster has, and what follows for a step that waits for one."""

import shlex
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple


class DaskWorker(NamedTuple):
    threads: int
    resources: Mapping[str, float]

    def fits(self, needs: Mapping[str, float]) -> bool:
        return all(self.resources.get(name, 0) >= amount for name, amount in needs.items())


@dataclass(frozen=True)
class Cluster:
    workers: dict[str, DaskWorker]  # by address
    asked_at: float

    @classmethod
    def of(cls, client: Any) -> "Cluster":
        asked_at = time.monotonic()
        described = client.sync(client.scheduler.identity, n_workers=-1)["workers"]
        workers = {address: DaskWorker(it["nthreads"], it["resources"]) for address, it in described.items()}
        return cls(workers, asked_at)

    @property
    def threads(self) -> int:
        return sum(worker.threads for worker in self.workers.values())

    def why_unserved(self, needs: Mapping[str, float]) -> str:
        """Empty if a worker will get to such a step."""
        if not self.workers:
            return "The Dask cluster has no workers yet, so the step waits."
        if any(worker.fits(needs) for worker in self.workers.values()):
            return ""
        option = shlex.quote(" ".join(f"{name}={amount:.15g}" for name, amount in needs.items()))
        reason = f"No Dask worker has what the step needs, so it waits. Start one with --resources {option}."
        declared = sorted({name for worker in self.workers.values() for name in worker.resources})
        if declared:
            reason += f" The workers declare {', '.join(declared)}."
        return reason
