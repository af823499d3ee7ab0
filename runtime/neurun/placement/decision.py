"""Where one node runs, and why."""

from enum import Enum
from typing import NamedTuple

from neurun.placement.requests import Demand


class Policy(Enum):
    """What chooses a backend where no `Demand` does, in the words that users see."""

    DEFAULT = "the default"
    LISTED = "BACKENDS"
    ALL_OPERATORS = "OP_BACKEND_ALLOPS"
    SCHEDULED = "USE_SCHEDULER"
    LIGHT = "its shapes change with the data, and it is too light to compile for each"
    FALLBACK = ""  # The rejections say it all.


class Rejection(NamedTuple):
    backend: str
    cause: Policy | Demand  # Why the backend was tried.
    op: str
    why: str

    def __str__(self) -> str:
        if isinstance(self.cause, Demand):
            return f"{self.cause.key} asks for {self.backend}, which cannot run {self.op}: {self.why}"
        return f"not on {self.backend}: {self.why}"


class Decision(NamedTuple):
    backend: str
    cause: Policy | Demand
    rejections: tuple[Rejection, ...] = ()  # Of the backends that were tried first.

    @property
    def reason(self) -> str:
        if self.rejections:
            return "; ".join(map(str, self.rejections))
        return self.cause.key if isinstance(self.cause, Demand) else self.cause.value

    @property
    def misses_demand(self) -> bool:
        return any(isinstance(each.cause, Demand) for each in self.rejections)
