#!/usr/bin/env bash
# Sets up what the example needs and trains it on 2 ranks, or on $RANKS. Arguments go to train.py.
set -euo pipefail
here=$(dirname "$0")
source "$here/../../environment.sh"
exec mpirun -n "${RANKS:-2}" python "$here/train.py" "$@"
