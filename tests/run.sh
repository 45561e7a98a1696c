#!/usr/bin/env bash
# Sets up what the tests need and runs them. Arguments go to pytest.
set -euo pipefail
unset PYTHONDONTWRITEBYTECODE # the tests start many processes, each of which would compile its imports again
source "$(dirname "$0")/../environment.sh"
cd "$MXREC_ROOT"
exec python -m pytest --numprocesses auto --maxprocesses 4 --dist loadfile "$@"
