"""jaxattn beside PyTorch on this machine. docs/reference/performance.md explains each case.

scripts/setup peers && .venv/bin/python scripts/benchmark.py [CASE ...] [--repeats N] [--json]
"""

import argparse
import json
import os
import sys
import tempfile
from contextlib import redirect_stdout


def main() -> None:
    # Imported here, so that the peers' own processes do not load JAX.
    from benchmarking.cases import CASES

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"Of: {', '.join(CASES)}.")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--json", action="store_true", help="Print only the ratios.")
    options = parser.parse_args()
    if options.repeats < 1 or not set(options.cases) <= CASES.keys():
        parser.error(f"Give one repeat or more, and cases from: {', '.join(CASES)}.")

    asked, ratios = options.cases or list(CASES), {}
    with redirect_stdout(sys.stderr if options.json else sys.stdout):
        for measure in dict.fromkeys(CASES[name] for name in asked):
            found = measure(options.repeats)
            print(*(f"{name}: {ratio:.3g}" for name, ratio in found.items()), sep="\n", flush=True)
            ratios |= found
    if options.json:
        print(json.dumps({name: ratios[name] for name in asked}))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as cache:  # Both sides compile afresh.
        os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", cache)
        os.environ["JAX_ENABLE_COMPILATION_CACHE"] = "false"
        main()
