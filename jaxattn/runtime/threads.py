"""A guard for libraries whose threads do not survive `os.fork`."""

import os

from jaxattn.errors import JaxattnError

_STARTED_IN: dict[str, int] = {}  # By library, the process. A forked child inherits this.


def require_own_threads(library: str) -> None:
    """Raise an error where a call to the library would hang or abort."""
    if _STARTED_IN.setdefault(library, os.getpid()) != os.getpid():
        raise JaxattnError(
            f"This process was forked from one that had used {library}, which cannot run in it. "
            "Start workers with multiprocessing.get_context('spawn')."
        )
