"""jaxattn beside PyTorch on this machine. docs/reference/performance.md explains each case.

scripts/setup peers
.venv/bin/python scripts/benchmark.py [CASE ...] [--repeats N] [--against REVISION] [--json]
"""

import argparse
import json
import os
import sys
import tempfile
from contextlib import redirect_stdout
from functools import partial


def main() -> None:
    # Imported here, so that the peers' own processes do not load JAX.
    from benchmarking.cases import CASES
    from benchmarking.growth import GROWTH, growth
    from benchmarking.waits import WAITS, is_revision, waits

    names = [*CASES, *WAITS, *GROWTH]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"Of: {', '.join(names)}.")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument(
        "--against", metavar="REVISION", help="Also time the waits of this git revision."
    )
    parser.add_argument("--json", action="store_true", help="Print only the cases' figures.")
    options = parser.parse_args()
    if options.repeats < 1 or not set(options.cases) <= set(names):
        parser.error(f"Give one repeat or more, and cases from: {', '.join(names)}.")
    if options.against and not is_revision(options.against):
        parser.error(f"--against takes a revision in this clone's history, not {options.against}.")

    measures = CASES | dict.fromkeys(WAITS, partial(waits, revision=options.against))
    measures |= dict.fromkeys(GROWTH, growth)
    asked = options.cases or names
    figures = {}
    with redirect_stdout(sys.stderr if options.json else sys.stdout):
        for measure in dict.fromkeys(measures[name] for name in asked):
            for name, figure in measure(options.repeats).items():
                print(f"{name}: {figure:.3g}", flush=True)
                if name.removesuffix("_ratio") in asked:
                    figures[name] = figure
    if options.json:
        print(json.dumps(figures))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as cache:  # Both sides compile afresh.
        os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", cache)
        os.environ["JAX_ENABLE_COMPILATION_CACHE"] = "false"
        main()
