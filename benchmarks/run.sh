#!/usr/bin/env bash
# Sets up mx_rec and its peers, and runs the benchmarks. Arguments go to run.py.
set -euo pipefail
here=$(dirname "$0")
MXREC_EXTRAS=${MXREC_EXTRAS:-tensorflow,mpich,examples,test,benchmarks} source "$here/../environment.sh"
exec python "$here/run.py" "$@"
