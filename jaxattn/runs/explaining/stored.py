"""Accounts on disk. They are derived, so one that is out of date or unreadable is left out."""

import hashlib
import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import pydantic

from jaxattn.analysis.accounts.explanation import Explanation
from jaxattn.analysis.accounts.facts import Account
from jaxattn.analysis.timeline import Timeline
from jaxattn.runtime.files import atomically
from jaxattn.version import VERSION

if TYPE_CHECKING:
    from jaxattn.runs.checkpoints.series import Checkpoints
    from jaxattn.runs.run import Run

FOLDER = "explanation"  # Within that of a run or a series.
Stamp = Callable[[Sequence[int]], str]  # Names all that these members' accounts depend on.


class _Stored(pydantic.BaseModel):
    stamp: str
    accounts: list[Account] = pydantic.Field(min_length=1)


def _digest(*sources: object) -> str:
    return hashlib.sha256(json.dumps([VERSION, *sources], sort_keys=True).encode()).hexdigest()


def run_stamp(run: "Run", timelines: Sequence[Timeline]) -> Stamp:
    """An account holds for as long as its members' weights and phases stay the same."""

    def stamp(members: Sequence[int]) -> str:
        checksums = run._records.last_checksums()
        own = [one.model_dump(mode="json") for one in timelines if one.member in members]
        return _digest(run._records.manifest.id, own, list(map(checksums.get, members)))

    return stamp


def series_stamp(series: "Checkpoints") -> Stamp:
    """An account holds for the prompts and the weights whose accuracy was last measured."""

    def stamp(members: object) -> str:
        latest = series.results.get("accuracy")
        digests = None if latest is None else latest.digest.values.tolist()
        return _digest(series._record.stamp(), digests)

    return stamp


def store(folder: Path, accounts: list[Account], stamp: Stamp) -> None:
    """Keep the accounts of one condition's seeds."""
    seeds = accounts[0].seeds
    stored = _Stored(stamp=stamp(seeds), accounts=accounts)
    with atomically(folder / f"account-{seeds[0]}-{_digest(seeds)[:8]}.json") as scratch:
        scratch.write_text(stored.model_dump_json(), encoding="utf-8")


def current(folder: Path, stamp: Stamp) -> list[list[Account]]:
    """The stored groups of accounts that still hold, the newest first."""
    paths = sorted(folder.glob("account-*.json"), key=lambda path: -path.stat().st_mtime_ns)
    groups = []
    for path in paths:
        try:
            stored = _Stored.model_validate_json(path.read_bytes())
        except pydantic.ValidationError:
            continue
        if stored.stamp == stamp(stored.accounts[0].seeds):
            groups.append(stored.accounts)
    return groups


def latest(folder: Path, stamp: Stamp) -> Explanation:
    """Each member's newest account that still holds."""
    found: dict[int, Account] = {}
    for accounts in current(folder, stamp):
        if not any(account.member in found for account in accounts):
            found |= {account.member: account for account in accounts}
    return Explanation(found[member] for member in sorted(found))
