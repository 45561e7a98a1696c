"""Checks and times the programs of `gpu_export.py` on JAX's default device. Usage: `gpu_check.py DIRECTORY`."""

import re
import sys
import time
from pathlib import Path

import jax
import jax.extend
import numpy as np
from gpu_inputs import generate_inputs, sample_outputs
from harness import print_header, print_row

_STEP_COUNT = 200


def check_program(path: Path, device: jax.Device) -> None:
    # The cache, which is the last argument and the last result, is updated in place.
    text = re.sub(
        r"(@main\(.*%arg4: tensor<\w+>)( \{[^}]*\})?", r"\1 {tf.aliasing_output = 3 : i32}", path.read_text(), count=1
    )
    program = device.client.compile_and_load(text, [device], jax.extend.backend.get_compile_options(1, 1))
    expected = np.load(path.with_suffix(".npz"))
    host_inputs = generate_inputs(*expected["shape"].tolist())
    *inputs, cache = jax.device_put(host_inputs, device)
    rows, spilled_values, is_finite, cache = program.execute([*inputs, cache])
    actual = sample_outputs(host_inputs[0], np.array(rows), np.array(spilled_values), np.array(cache))
    error = max(np.abs(values - expected[f"arr_{index}"]).max() for index, values in enumerate(actual))
    if not (is_finite and error <= expected["tolerance"]):
        raise SystemExit(f"{path.stem} differs from TensorFlow's result by {error}")
    start = time.perf_counter()
    for _ in range(_STEP_COUNT):
        cache = program.execute([*inputs, cache])[-1]
    cache.block_until_ready()
    print_row(path.stem, 1000 * (time.perf_counter() - start) / _STEP_COUNT, f"{error:.1e}")


if __name__ == "__main__":
    default_device = jax.devices()[0]
    print_header(f"{default_device.device_kind}, JAX {jax.__version__}:", ["program", "ms", "largest difference"])
    for program_path in sorted(Path(sys.argv[1]).glob("*.mlir")):
        check_program(program_path, default_device)
