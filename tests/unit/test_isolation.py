"""tests/unit needs neither TensorFlow nor the servers of warm_python.py."""

import os
import subprocess
import sys
from pathlib import Path

COLLECT_UNIT_TESTS = """
import os, sys, pytest
status = pytest.main(["--collect-only", "--quiet", "-p", "no:cacheprovider", sys.argv[1]])
assert status == 0, status
assert sys.modules["tensorflow"] is None
assert "MXREC_TEST_WARM_PYTHON" not in os.environ
"""


def test_unit_tests_without_tensorflow_are_collected():
    environment = {name: value for name, value in os.environ.items() if name != "MXREC_TEST_WARM_PYTHON"}
    command = [sys.executable, "-c", COLLECT_UNIT_TESTS, str(Path(__file__).parent)]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
