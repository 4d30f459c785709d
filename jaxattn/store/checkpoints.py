"""Orbax checkpoints of plain arrays: written whole, read a slice at a time."""

import glob
import logging
import sys
import tempfile
import threading
import time
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from jaxattn.runtime.helper_process import Helper
from jaxattn.runtime.threads import require_own_threads

_CHUNK_BYTES = 2**20  # The least that Orbax accepts without a warning.
_SECONDS_TO_SETTLE = 1
_SAVING = threading.Lock()  # Orbax numbers saves with a counter that the whole process shares.


def write_checkpoint(path: Path, tree: Mapping[str, Any]) -> None:
    """Save nested dicts of NumPy arrays. They carry no sharding, so they open on any devices."""
    import jax

    if jax.process_count() > 1:
        # Whatever its options, Orbax would write NumPy arrays from process 0 alone.
        with _SAVING:
            _outside_the_cluster().call(write_checkpoint, path, tree)
        return
    import orbax.checkpoint as ocp

    def save() -> None:
        # Weights hardly compress, and nothing changes them now. So Orbax is spared that and a copy.
        kinds = ocp.type_handlers.create_type_handler_registry(
            (np.ndarray, ocp.type_handlers.NumpyHandler(deepcopy_host_arrays=False)),
            (jax.Array, ocp.type_handlers.get_type_handler(jax.Array)),
        )
        handler = ocp.PyTreeCheckpointHandler(
            use_ocdbt=True, use_zarr3=True, use_compression=False, type_handler_registry=kinds
        )
        chunks = jax.tree.map(lambda _: ocp.SaveArgs(chunk_byte_size=_CHUNK_BYTES), tree)
        with ocp.Checkpointer(handler) as checkpointer, _without_wildcards(path.resolve()) as alias:
            checkpointer.save(alias, args=ocp.args.PyTreeSave(tree, save_args=chunks))

    # Orbax starts an event loop, which it cannot do on a notebook's thread.
    require_own_threads("TensorStore")
    with _SAVING, _failing_once(), ThreadPoolExecutor(1) as thread:
        thread.submit(save).result()
    # Orbax reports some failures with only a warning, so read something back.
    first_path, _ = jax.tree.leaves_with_path(tree)[0]
    read_slices(path, [jax.tree_util.keystr(first_path, simple=True, separator=".")])
    for marker in path.glob("commit_success.txt"):
        marker.write_text("")  # It names the folder's absolute path, and a run stores no path.


@cache
def _outside_the_cluster() -> Helper:
    return Helper()


@contextmanager
def _failing_once() -> Iterator[None]:
    """Leave a failure to its exception, without a traceback from each level of Orbax.

    Orbax closes its event loop at the first error, and every write still under way then fails too.
    """
    logger = logging.getLogger("absl")
    hook = sys.unraisablehook

    def is_from_elsewhere(record: logging.LogRecord) -> bool:
        return "orbax" not in Path(record.pathname).parts

    def on_dropped(error: Any) -> None:
        if str(error.exc_value) != "Event loop is closed":
            hook(error)

    logger.addFilter(is_from_elsewhere)
    sys.unraisablehook = on_dropped
    try:
        yield
    except Exception:
        time.sleep(_SECONDS_TO_SETTLE)  # Or those writes would make the folder again.
        raise
    finally:
        logger.removeFilter(is_from_elsewhere)
        sys.unraisablehook = hook


@contextmanager
def _without_wildcards(path: Path) -> Iterator[Path]:
    """Orbax uses its folder's path as a glob pattern, and loses arrays under one like `run[1]`."""
    if glob.escape(str(path)) == str(path):
        yield path
        return
    with tempfile.TemporaryDirectory() as scratch:
        link = Path(scratch, "link")
        link.symlink_to(path.parent, target_is_directory=True)
        yield link / path.name


def read_slices(path: Path, names: Iterable[str], index: Any = ...) -> dict[str, np.ndarray]:
    """`array[index]` for each dotted name. Arrays in `index` broadcast, as in NumPy.

    Orbax restores only whole arrays, so this goes to TensorStore, in which Orbax keeps them.
    """
    import tensorstore as ts

    require_own_threads("TensorStore")
    context = ts.Context()
    folder = {"driver": "file", "path": f"{path.resolve()}/"}
    opening = {
        name: ts.open(
            {"driver": "zarr3", "kvstore": {"driver": "ocdbt", "base": folder, "path": name}},
            read=True,
            context=context,
        )
        for name in names
    }
    reads = {name: opened.result().vindex[index].read() for name, opened in opening.items()}
    return {name: read.result() for name, read in reads.items()}
