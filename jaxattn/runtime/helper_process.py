"""A second Python process that makes calls for this one.

It is not one of `multiprocessing`, which would run the user's script again.
"""

import atexit
import gc
import importlib
import os
import pickle
import signal
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from jaxattn.errors import JaxattnError


class Helper:
    """A process that starts at once, imports `modules` while it waits, and uses no accelerator."""

    def __init__(self, *modules: str) -> None:
        command = [sys.executable, "-P", "-c", f"from {__name__} import serve; serve()", *modules]
        env = os.environ | {"JAX_PLATFORMS": "cpu", "PYTHONPATH": os.pathsep.join(sys.path)}
        self._process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=env
        )
        atexit.register(self._end)

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Make one call at a time. What it raises there is raised here."""
        calls = self._process.stdin
        answers = self._process.stdout
        assert calls and answers
        try:
            pickle.dump((function, arguments), calls, pickle.HIGHEST_PROTOCOL)
            calls.flush()
            result, error = pickle.load(answers)
        except (EOFError, BrokenPipeError):
            raise JaxattnError(
                f"A helper process ended with status {self._process.wait()}, perhaps for lack of "
                "memory. What was saved is intact, so run the same command again."
            ) from None
        if error:
            raise error
        return result

    def _end(self) -> None:
        self._process.kill()
        self._process.communicate()


def serve() -> None:
    """Answer calls until the parent ends. It outlives a signal, so that a stopping run can save."""
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR2):
        signal.signal(number, signal.SIG_IGN)
    answers = sys.stdout.buffer
    sys.stdout = sys.stderr
    gc.set_threshold(100_000)  # It collects often enough, and imports a tenth faster.
    for module in sys.argv[1:]:
        importlib.import_module(module)
    with suppress(EOFError, pickle.UnpicklingError, BrokenPipeError):
        while True:
            function, arguments = pickle.load(sys.stdin.buffer)
            try:
                answer: tuple = function(*arguments), None
            except Exception as error:
                answer = None, error
            pickle.dump(answer, answers)
            answers.flush()
    os._exit(0)
