"""Adding one part to an account: its facts, or the reason why it has none."""

from collections.abc import Callable
from typing import Any

from jaxattn.analysis.accounts.facts import Account, Part
from jaxattn.errors import InputError


class Undecided(Exception):
    """A part of an account has nothing to claim. The message is a sentence that says why."""


def with_part(account: Account, part: Part, find: Callable[[], Any]) -> Account:
    """`find` gives the part's facts, or a dict of several of the account's fields."""
    try:
        found = find()
    except Undecided as reason:
        found = {"gaps": {part: str(reason)}}
    except InputError as refusal:  # A method does not apply to this model, task or optimiser.
        found = {"gaps": {part: f"This was not tested. {refusal}"}}
    fields = found if isinstance(found, dict) else {part: found}
    return account.model_copy(update=fields | {"gaps": account.gaps | fields.get("gaps", {})})
