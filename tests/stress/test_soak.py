"""Two jobs of 2 ranks run the same steps. One is killed at random times, and the other is checked for leaks."""

import contextlib
import json
import os
import random
import signal
import time
from pathlib import Path

import pytest
from cluster import TIMEOUT_SECONDS, start_python
from scale import IS_LONG, SEED

JOB_SCRIPT = Path(__file__).with_name("soak_job.py")
MIN_SECONDS = 1800 if IS_LONG else 0
MIN_KILL_COUNT = 10 if IS_LONG else 2
MAX_SECONDS_TO_KILL = 30 if IS_LONG else 1
MIN_STEP_COUNT = 900
MAX_STEP_LAG = 100  # by which one job may run ahead of the other
MAX_GROWTH_FACTORS = {"descriptors": 1, "threads": 1.1, "checkpoint_bytes": 1.1, "ssd_bytes": 1.2}
MAX_GROWTH_FACTORS.update({"memory": 1.03, "allocated": 1.01} if IS_LONG else {"memory": 1.1, "allocated": 1.1})


class Job:
    def __init__(self, directory, control_path):
        self.directory = directory
        self._control_path = control_path
        self.resources = contextlib.ExitStack()
        directory.mkdir()
        self._logs = [(directory / f"rank_{rank}.log").open("w+") for rank in range(2)]
        self.reports = [[], []]
        self._partial_lines = ["", ""]

    def start_ranks(self):
        self.resources.close()
        errors = self.resources.enter_context((self.directory / "errors").open("w"))
        self.launcher = self.resources.enter_context(
            start_python(2, [JOB_SCRIPT, self.directory, self._control_path], {}, stderr=errors, stdout=errors)
        )
        self._report_counts_at_start = list(map(len, self.reports))

    def read_reports(self):
        """Reads the new reports, and returns the last step that both ranks have reported."""
        for rank, log in enumerate(self._logs):
            *lines, self._partial_lines[rank] = (self._partial_lines[rank] + log.read()).split("\n")
            self.reports[rank] += map(json.loads, lines)
        return min(reports[-1]["step"] if reports else 0 for reports in self.reports)

    def drop_partial_lines(self):
        self._partial_lines = ["", ""]

    def has_reported(self):
        return all(len(reports) > count for reports, count in zip(self.reports, self._report_counts_at_start))

    def check_exit_status(self, *statuses):
        assert self.launcher.poll() in statuses, (self.directory / "errors").read_text()[-4000:]


def write_control_file(control_path, last_step, is_final):
    control_path.with_suffix(".new").write_text(json.dumps([last_step, is_final]))
    control_path.with_suffix(".new").replace(control_path)


def run_soak(baseline_job, killed_job, control_path):
    """Runs both jobs to the same step, kills and restarts one repeatedly, and returns the number of kills."""
    generator = random.Random(SEED)
    deadline = time.monotonic() + MIN_SECONDS
    kill_count = 0
    kill_time = None
    last_step = 0
    while time.monotonic() < deadline or kill_count < MIN_KILL_COUNT or last_step < MIN_STEP_COUNT:
        last_step = max(last_step, min(baseline_job.read_reports(), killed_job.read_reports()) + MAX_STEP_LAG)
        write_control_file(control_path, last_step, False)
        time.sleep(0.05)
        baseline_job.check_exit_status(None)
        killed_job.check_exit_status(None)
        if kill_time is None and killed_job.has_reported():
            kill_time = time.monotonic() + MAX_SECONDS_TO_KILL * generator.random()
        if kill_time is not None and time.monotonic() > kill_time and (IS_LONG or kill_count < MIN_KILL_COUNT):
            os.kill(generator.choice(killed_job.reports)[-1]["process_id"], signal.SIGKILL)
            assert killed_job.launcher.wait(TIMEOUT_SECONDS)
            killed_job.read_reports()
            killed_job.drop_partial_lines()
            killed_job.start_ranks()
            kill_count += 1
            kill_time = None
    write_control_file(control_path, last_step + MAX_STEP_LAG, True)
    for job in (baseline_job, killed_job):
        job.launcher.wait(TIMEOUT_SECONDS)
        job.check_exit_status(0)
        assert job.read_reports() == last_step + MAX_STEP_LAG
    return kill_count


@pytest.mark.timeout(MIN_SECONDS + 600)
def test_job_killed_at_random_matches_baseline_whose_resource_use_is_bounded(tmp_path):
    control_path = tmp_path / "control"
    write_control_file(control_path, 0, False)
    baseline_job = Job(tmp_path / "baseline", control_path)
    killed_job = Job(tmp_path / "killed", control_path)
    with baseline_job.resources, killed_job.resources:
        baseline_job.start_ranks()
        killed_job.start_ranks()
        kill_count = run_soak(baseline_job, killed_job, control_path)
    for expected, actual in zip(baseline_job.reports, killed_job.reports):
        assert {(report["step"], report["digest"]) for report in actual} == {
            (report["step"], report["digest"]) for report in expected
        }
        last_report = expected[-1]
        third = len(expected) // 3
        assert last_report["evicted"] > last_report["rows"] > last_report["rows_on_ssd"] > 0 and last_report["refused"]
        print(f"{last_report['step']:,} steps, {kill_count} kills, {last_report['evicted']:,} rows evicted")
        for name, max_growth_factor in MAX_GROWTH_FACTORS.items():
            middle_peak, final_peak = (
                max(report[name] for report in expected[index * third : (index + 1) * third]) for index in (1, 2)
            )
            print(f"  {name}: at most {middle_peak:,} in the middle third and {final_peak:,} in the last")
            assert final_peak <= max_growth_factor * middle_peak, name
    assert len(os.listdir(killed_job.directory / "saved")) <= len(os.listdir(baseline_job.directory / "saved")) + 4
