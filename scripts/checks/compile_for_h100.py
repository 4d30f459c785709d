"""Compile presets for an H100 that is not there, and print what each would take, as JSON.

pip install "jax[cuda12]" && python scripts/checks/compile_for_h100.py [PRESET ...]

Nothing runs. This leans on JAX's private CUDA plugin interface, so CI leaves it out.
"""

import json
import re
import sys
import tempfile
from unittest import mock

import jax
from jax.experimental import topologies
from jax.sharding import SingleDeviceSharding

from jaxattn.runs.train import plan
from jaxattn.runtime.compiling import GPU_OPTIONS, Compiled, pinned_numerics

PRESETS = ["index", "binding", "number-paper", "letter-paper", "grokking-paper", "binding-paper"]
MEMORY = 80 * 10**9
H100 = f"""
gpu_device_info {{
  cuda_compute_capability {{ major: 9 }}
  core_count: 132 fpus_per_core: 128 clock_rate_ghz: 1.98
  threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 2048
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
  registers_per_core_limit: 65536 registers_per_block_limit: 65536
  shared_memory_per_block: 49152 shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472 l2_cache_size: 52428800
  device_memory_size: {MEMORY} memory_bandwidth: 3352320000000
}}
platform_name: "CUDA"
device_description_str: "NVIDIA H100 80GB HBM3"
"""


def compiled_for(device: jax.Device, program: Compiled) -> dict[str, float]:
    def placed(leaf: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=SingleDeviceSharding(device))

    with pinned_numerics():
        lowered = program.function.lower(*jax.tree.map(placed, program.arguments))
        executable = lowered.compile(GPU_OPTIONS | {"xla_gpu_autotune_level": 0})
    use = executable.memory_analysis()
    text = executable.as_text()
    size = use.argument_size_in_bytes + use.output_size_in_bytes + use.temp_size_in_bytes
    return {"gigabytes": round(size / 1e9, 3), "sorts": len(re.findall(r" sort\(|RadixSort", text))}


def main() -> None:
    jax.config.update("jax_platforms", "cpu")  # So the plugin loads without looking for a driver.
    jax.config.update("jax_enable_compilation_cache", False)
    jax.devices()
    described = topologies.get_topology_desc(platform="cuda", target_config=H100, topology="1x1x1")
    device = described.devices[0]
    found = {}
    # Sized as for the three quarters of its memory that JAX takes.
    as_on_gpu = {"on_accelerator": lambda: True, "device_memory": lambda: 2**35}
    with mock.patch.multiple(sizing, **as_on_gpu), tempfile.TemporaryDirectory() as out:
        for preset in sys.argv[1:] or PRESETS:
            group = plan(preset, {}, out).groups[0]
            names = [probe.name for probe in group.programs.recorded_probes]
            jobs = dict(zip(names, group.probe_programs(), strict=True))
            jobs["training"] = group.programs.advance(group.size)
            sizes = {name: compiled_for(device, program) for name, program in jobs.items()}
            found[preset] = {"members": group.size} | sizes
            print(preset, found[preset], file=sys.stderr)
    print(json.dumps(found, indent=1))


if __name__ == "__main__":
    main()
