"""A process's share of a run's groups."""

import re
from typing import NamedTuple

from jaxattn.errors import InputError

MAX_SHARDS = 4096


class Shard(NamedTuple):
    number: int = 0
    of: int = 1

    @classmethod
    def read(cls, text: str | None) -> "Shard":
        """From `I/N`. N/N is 0/N, so schedulers may count from 0 or from 1."""
        match = re.fullmatch(
            r"\s*(\d{1,9})\s*/\s*(\d{1,9})\s*", "0/1" if text is None else str(text)
        )
        if not match or not int(match[1]) <= int(match[2]) <= MAX_SHARDS or not int(match[2]):
            raise InputError(
                f"A shard is written I/N, as in 0/4, with I at most N and N from 1 to "
                f"{MAX_SHARDS:,}, not {text!r}."
            )
        return cls(int(match[1]) % int(match[2]), int(match[2]))

    def owns(self, group: int) -> bool:
        return group % self.of == self.number

    def is_apart_from(self, other: "Shard") -> bool:
        return self.of == other.of and self.number != other.number

    def __str__(self) -> str:
        return f"{self.number}/{self.of}"


WHOLE = Shard()
