"""What the user asks of placement, with canonical backend names."""

from typing import NamedTuple

from neurun.config import OP_PREFIX
from neurun.errors import ConfigError

EXEC_TIME_FILE = "exec_time.json"  # In the current directory, as upstream keeps it.
ALL_KEY, MAP_KEY = f"{OP_PREFIX}ALLOPS", f"{OP_PREFIX}MAP"


class Demand(NamedTuple):
    """A setting that puts particular operators on a backend."""

    key: str
    backend: str
    rank: int  # Of the setting's source; 0 is the strongest.


class Requests(NamedTuple):
    preferences: tuple[str, ...]  # The usable entries of BACKENDS.
    listed: bool  # Whether the user set BACKENDS.
    all_operators: str
    keyed: tuple[Demand, ...]  # By kind of operator, the strongest source first.
    mapped: dict[int, Demand]  # By operator index.
    strict: bool

    @property
    def chosen(self) -> bool:
        return bool(self.listed or self.all_operators or self.keyed or self.mapped)

    def notices(self, operators: int) -> list[str]:
        absent = [index for index in self.mapped if index >= operators]
        return [f"{MAP_KEY}: there is no operator {index}; the model has {operators}" for index in absent]


def parse_map(text: str) -> dict[int, str]:
    mapped: dict[int, str] = {}
    for item in filter(str.strip, text.split(";")):
        index, _, name = (part.strip() for part in item.partition("="))
        if not (index.isdecimal() and len(index) < 10 and name) or "=" in name:
            raise ConfigError(f"{MAP_KEY} holds {item!r}", "write it as 0=cpu;3=opencl")
        mapped.setdefault(int(index), name)
    return mapped
