"""Where a job's time goes."""

from __future__ import annotations

from dataclasses import asdict, dataclass, field
from typing import Literal

Bottleneck = Literal["none", "slow_rank", "loader", "link", "uneven_steps", "weights"]


@dataclass(frozen=True)
class RankProfile:
    """One rank's mean step, in seconds. The times add up to the whole step."""

    compute: float
    """All that is none of the other times."""
    loading: float
    """Waiting for the next batch of a data loader."""
    waiting: float
    """Waiting for other ranks to arrive."""
    communication: float
    """Communication that compute did not hide."""
    arrives_last: float
    """The fraction of the steps in which the other ranks waited for this one."""
    fetching: float = 0
    """Waiting for offloaded weights to reach the GPU."""


@dataclass(frozen=True)
class Profile:
    """What `World.profile` returns. It prints as a table."""

    ranks: list[RankProfile]
    steps: int
    """How many steps the means are over. With 0, the whole run so far counts as one step."""
    step_seconds: float
    bytes_per_second: float
    """The sizes of the collectives, divided by their time; 0 if there were none."""
    slowest_rank: int | None
    """None if none stands out."""
    bottleneck: Bottleneck
    advice: str
    """A sentence or two that name the bottleneck and its remedy."""
    table: str = field(repr=False)

    def __str__(self) -> str:
        return self.table.rstrip()

    def to_dict(self, prefix: str = "") -> dict[str, float]:
        """The numbers, for a logger. A rank's are named as in `waiting/1`."""
        numbers = {"step_seconds": self.step_seconds, "bytes_per_second": self.bytes_per_second}
        for number, rank in enumerate(self.ranks):
            numbers |= {f"{name}/{number}": value for name, value in asdict(rank).items()}
        return {prefix + name: value for name, value in numbers.items()}
