"""The `jaxattn` command: parse arguments, call the library, print.

Each command imports what it needs, so that the quick ones never load JAX.
"""

import sys
import warnings
from contextlib import redirect_stdout
from typing import Annotated

import typer

import jaxattn
from jaxattn.cli.experiments import attribute, compare
from jaxattn.cli.explaining import explain
from jaxattn.cli.reading import ask, metrics, phases, replay, shortcuts, transitions
from jaxattn.cli.reporting import report
from jaxattn.cli.reproducing import reproduce
from jaxattn.cli.scoring import checkpoints, score
from jaxattn.cli.startup import start_up
from jaxattn.cli.storing import export, prune, store
from jaxattn.cli.training import fork, presets, run
from jaxattn.cli.working import interruptible
from jaxattn.errors import InputError, JaxattnError
from jaxattn.runtime.display import PrintableStream, printable

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
# In the order in which --help lists them.
_COMMANDS = (
    run,
    explain,
    presets,
    report,
    phases,
    shortcuts,
    transitions,
    metrics,
    replay,
    ask,
    fork,
    compare,
    attribute,
    store,
    prune,
    export,
    score,
    checkpoints,
    reproduce,
)
for command in _COMMANDS:
    app.command()(interruptible(command))


def _print_version(is_asked: bool) -> None:
    if is_asked:
        print(f"jaxattn {jaxattn.__version__}")
        raise typer.Exit()


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version and exit.")
    ] = False,
) -> None:
    """Train a sweep of small transformers, keep every step, and replay it."""


def main() -> None:
    """Exit with 0 when done, 1 on failure and 2 on bad input."""
    warnings.formatwarning = lambda message, *_, **__: printable(f"Warning: {message}\n")
    start_up()
    try:
        # Labels, tokens and names come from files, which may hold a terminal's escape codes.
        with redirect_stdout(PrintableStream(sys.stdout)):
            app(prog_name="jaxattn")
    except JaxattnError as error:
        print(printable(f"Error: {error}"), file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)
