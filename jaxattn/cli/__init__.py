"""The `jaxattn` command: parse arguments, call the library, print."""

import sys
import warnings

from jaxattn.cli.commands import app
from jaxattn.cli.scoring import score
from jaxattn.errors import InputError, JaxattnError

app.command()(score)


def main() -> None:
    """Exit with 0 when done, 1 on failure and 2 on bad input."""
    warnings.formatwarning = lambda message, *_, **__: f"Warning: {message}\n"
    try:
        app(prog_name="jaxattn")
    except JaxattnError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)
