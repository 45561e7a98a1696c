"""Many steps on 2 ranks, with evaluations on uneven data in between."""

from pathlib import Path

from cluster import run_python
from scale import IS_LONG, SEED


def test_steps_with_uneven_evaluations_leave_no_message_or_memory_behind():
    run = run_python(Path(__file__).with_name("endurance_job.py"), 100_000 if IS_LONG else 5000, SEED, ranks=2)
    print(run.stdout)
    assert run.returncode == 0, run.stderr[-4000:]
