#!/usr/bin/env bash
# Builds the wheel into dist/. It needs Python and a C compiler, and neither TensorFlow nor MPI.
set -euo pipefail
cd "$(dirname "$0")"
tools=$(mktemp -d)
trap 'rm -rf "$tools"' EXIT
"${MXREC_PYTHON:-python3}" -m venv "$tools"
"$tools/bin/python" -m pip install --quiet --disable-pip-version-check build
"$tools/bin/python" -m build --outdir dist .
