"""Sharing jobs among the cores or accelerators present, without reconfiguring JAX."""

import queue
import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from contextlib import contextmanager
from typing import Any, TypeVar

import jax

from jaxattn.errors import JaxattnError
from jaxattn.runtime.machine import count_cores
from jaxattn.runtime.threads import require_own_threads

Job = TypeVar("Job")
Result = TypeVar("Result")


def worker_devices() -> list[Any]:
    """Return a device for each job that can run at once: every device, and on a CPU, every core.

    XLA releases the GIL and runs calls from several threads side by side on one CPU device, so
    the cores share a single compilation.
    """
    require_own_threads("JAX")
    devices = jax.local_devices()
    if devices[0].platform != "cpu":
        return devices
    workers = max(count_cores(), len(devices))
    return [devices[worker % len(devices)] for worker in range(workers)]


def in_parallel(
    work: Callable[[Job, Any], Result],
    jobs: Sequence[Job],
    devices: Sequence[Any] | None = None,
    stop: threading.Event | None = None,
) -> list[Result]:
    """Call `work(job, device)` for each job. After a failure no job starts, and `stop` is set."""
    free: queue.SimpleQueue = queue.SimpleQueue()
    for device in devices or worker_devices():
        free.put(device)

    def on_free_device(job: Job) -> Result:
        device = free.get()
        try:
            return work(job, device)
        except (MemoryError, jax.errors.JaxRuntimeError) as error:
            is_out_of_memory = isinstance(error, MemoryError) or "RESOURCE_EXHAUSTED" in str(error)
            if not is_out_of_memory:
                raise
            raise JaxattnError(
                "Memory ran out. What was saved is intact. Free some, or use a smaller batch, "
                "group or model, or fewer examples."
            ) from error
        finally:
            free.put(device)

    pool = ThreadPoolExecutor(free.qsize())
    try:
        futures = [pool.submit(on_free_device, job) for job in jobs]
        pending = set(futures)
        while pending:  # A timeout lets this thread handle signals that others received.
            done, pending = wait(pending, timeout=0.2, return_when=FIRST_EXCEPTION)
            for future in done:
                future.result()
    except BaseException as error:
        if stop:
            stop.set()
        # Jobs that can be stopped are saving. Others may compile for long, so Ctrl-C leaves them.
        is_interrupt = not isinstance(error, Exception)
        pool.shutdown(wait=stop is not None or not is_interrupt, cancel_futures=True)
        raise
    pool.shutdown()
    return [future.result() for future in futures]


@contextmanager
def stop_on_signals() -> Iterator[threading.Event]:
    """Yield an event that Ctrl-C and SIGTERM set. A second signal has its usual effect."""
    stop = threading.Event()
    on_main_thread = threading.current_thread() is threading.main_thread()
    handled = (signal.SIGINT, signal.SIGTERM) if on_main_thread else ()
    previous = {number: signal.getsignal(number) or signal.SIG_DFL for number in handled}

    def restore() -> None:
        for number, handler in previous.items():
            signal.signal(number, handler)

    def request_stop(*_: Any) -> None:
        stop.set()
        restore()

    for number in handled:
        signal.signal(number, request_stop)
    try:
        yield stop
    finally:
        restore()
