"""Orbax checkpoints of plain arrays: written whole, read a slice at a time."""

from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

_CHUNK_BYTES = 2**20  # The least that Orbax accepts without a warning.


def write_checkpoint(path: Path, tree: Mapping[str, Any]) -> None:
    """Save nested dicts of NumPy arrays. They carry no sharding, so they open on any devices."""
    import jax
    import orbax.checkpoint as ocp

    def save() -> None:
        # Weights hardly compress, and compressing them would take time from training.
        handler = ocp.PyTreeCheckpointHandler(use_ocdbt=True, use_zarr3=True, use_compression=False)
        chunks = jax.tree.map(lambda _: ocp.SaveArgs(chunk_byte_size=_CHUNK_BYTES), tree)
        with ocp.Checkpointer(handler) as checkpointer:
            checkpointer.save(path.resolve(), args=ocp.args.PyTreeSave(tree, save_args=chunks))

    # Orbax starts an event loop, which it cannot do on a notebook's thread.
    with ThreadPoolExecutor(1) as thread:
        thread.submit(save).result()


def read_slices(path: Path, names: Iterable[str], index: Any = ...) -> dict[str, np.ndarray]:
    """`array[index]` for each dotted name. Lists in `index` select along their own axes.

    Orbax restores only whole arrays, so this goes to TensorStore, in which Orbax keeps them.
    """
    import tensorstore as ts

    context, folder = ts.Context(), {"driver": "file", "path": f"{path.resolve()}/"}
    opening = {
        name: ts.open(
            {"driver": "zarr3", "kvstore": {"driver": "ocdbt", "base": folder, "path": name}},
            read=True,
            context=context,
        )
        for name in names
    }
    reads = {name: opened.result().oindex[index].read() for name, opened in opening.items()}
    return {name: read.result() for name, read in reads.items()}
