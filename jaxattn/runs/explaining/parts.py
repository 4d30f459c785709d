"""Adding one part to an account: its facts, or the reason why it has none."""

from collections.abc import Callable
from typing import Any

from jaxattn.analysis.accounts.facts import Account, Part
from jaxattn.analysis.timeline import Timeline
from jaxattn.errors import InputError


class Undecided(Exception):
    """A part of an account has nothing to claim. The message is a sentence that says why."""


def require_transition(timeline: Timeline) -> int:
    """Return the step at which a member learnt the rule, since only that has a cause to test."""
    if timeline.transition_step is None or timeline.transition_step <= timeline.first_step:
        raise Undecided("It did not change to the rule in this run, so there is nothing to test.")
    return timeline.transition_step


def fields_of(part: Part, find: Callable[[], Any]) -> dict[str, Any]:
    """`find` gives the part's facts, or a dict of several of the account's fields."""
    try:
        found = find()
    except Undecided as reason:
        return {"gaps": {part: str(reason)}}
    except InputError as refusal:  # A method does not apply to this model, task or optimiser.
        return {"gaps": {part: f"This was not tested. {refusal}"}}
    return found if isinstance(found, dict) else {part: found}


def with_fields(account: Account, fields: dict[str, Any]) -> Account:
    return account.model_copy(update=fields | {"gaps": account.gaps | fields.get("gaps", {})})


def with_part(account: Account, part: Part, find: Callable[[], Any]) -> Account:
    return with_fields(account, fields_of(part, find))
