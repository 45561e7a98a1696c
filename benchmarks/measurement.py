"""The worker's side of the harness: timing, memory, and the request loop. It runs in every peer's environment."""

import json
import os
import resource
import sys
import time
import traceback
from pathlib import Path
from typing import Callable, Dict, Optional

import numpy as np
from workload import UNTIMED_FINAL_STEPS

LEARNING_RATE = 0.01
INITIAL_ACCUMULATOR = 0.1
DENSE_FEATURE_COUNT = 13
# For DLRM, the widths of the hidden layers below and above the interaction.
MODELS = {"MMoE": (), "small DLRM": ([64], [64]), "standard DLRM": ([512, 256, 64], [512, 256])}
_WARM_UP_STEPS = 6


def time_calls(function: Callable[[], object], count: int = 1) -> float:
    """Returns the mean milliseconds of `count` calls."""
    start = time.perf_counter()
    for _ in range(count):
        function()
    return 1000 * (time.perf_counter() - start) / count


def get_resident_bytes() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()


def touch_free_memory(byte_count: int) -> None:
    """Allocates, writes and frees memory.

    Some virtual machines get a page from their host when it is first touched, at up to 100 times the cost of a page
    fault. A static table pays that before the timed steps, and a growing one would pay it during them. The process's
    own page faults remain in the timing.
    """
    np.ones(byte_count, np.uint8)


def measure_steps(
    batch_count: int, run_step: Callable[[], object], fetch_rows: Callable[[], np.ndarray], value_count: int
) -> Dict[str, float]:
    """Consumes all batches. Returns a step's mean elapsed and CPU time, and the mean change of the first rows.

    Args:
        batch_count: The number of batches, of which the last repeats the first.
        run_step: Runs a step on the next batch.
        fetch_rows: Does the same, and returns the rows that it has looked up.
        value_count: The final number of values in the rows of all tables.
    """
    initial_rows = fetch_rows().copy()
    touch_free_memory(24 * value_count + (64 << 20))
    time_calls(run_step, _WARM_UP_STEPS - 1)
    step_count = batch_count - _WARM_UP_STEPS - UNTIMED_FINAL_STEPS
    start_cpu_time = time.process_time()
    milliseconds = time_calls(run_step, step_count)
    cpu_milliseconds = 1000 * (time.process_time() - start_cpu_time) / step_count
    time_calls(run_step, UNTIMED_FINAL_STEPS - 1)
    displacement = float(np.abs(fetch_rows() - initial_rows).mean(dtype=np.float64))
    return {"milliseconds": milliseconds, "cpu_milliseconds": cpu_milliseconds, "displacement": displacement}


def serve_requests(measure: Callable[..., Optional[Dict[str, float]]]) -> None:
    """Calls `measure` with JSON arguments, and prints its result unless that is None.

    With a command-line argument it makes one call. Otherwise it forks a child for each line of standard input, so that
    the framework is imported once and no measurement affects the next.
    """
    if sys.argv[1:]:
        result = measure(**json.loads(sys.argv[1]))
        if result is not None:
            print(json.dumps(result))
        return
    responses = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    for line in sys.stdin:
        if not os.fork():
            try:
                print(json.dumps(measure(**json.loads(line))), file=responses, flush=True)
            except BaseException:
                traceback.print_exc()
                os._exit(1)
            os._exit(0)
        if os.wait()[1]:
            sys.exit(1)
