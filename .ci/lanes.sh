# Set-up for .ci/run and .ci/release. A lane is a copy of the checkout with a virtual environment of its own.
set -euo pipefail
unset PYTHONDONTWRITEBYTECODE PYTHONPATH MXREC_PYTHON MXREC_VENV MXREC_EXTRAS MXREC_REQUIREMENTS
checkout=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

# To test another version of TensorFlow, add it to LANES and to configure_lane.
LANES=(current 1.15 2.6.5 2.15)

configure_lane() {
  case $1 in
  current)
    # The full wheel has GPU kernels, which the tests of GPU placement need. They need no GPU.
    # tf-keras is Keras 2. It requires the full wheel, so it is not in the test extra.
    export MXREC_EXTRAS=full-tensorflow,mpich,examples,test,lint MXREC_REQUIREMENTS=tf-keras
    ;;
  2.15)
    # The last release with Estimators and Keras 2.
    MXREC_PYTHON=$("$checkout/.ci/python" 3.11)
    export MXREC_PYTHON MXREC_EXTRAS=mpich,examples,test MXREC_REQUIREMENTS="tensorflow-cpu==2.15.1"
    ;;
  1.15 | 2.6.5)
    install_system_packages mpicc.openmpi:libopenmpi-dev mpirun.openmpi:openmpi-bin
    MXREC_PYTHON=$("$checkout/.ci/python" 3.7)
    # mpi4py has no wheel for Python 3.7. 3.1, the oldest supported release, builds without running Cython.
    export MXREC_PYTHON MXREC_EXTRAS=tensorflow,examples,test MXREC_REQUIREMENTS="mpi4py<4"
    if [ "$1" = 2.6.5 ]; then
      export MXREC_EXTRAS=examples,test MXREC_REQUIREMENTS="mpi4py<4 tensorflow-cpu==2.6.5"
    fi
    ;;
  *)
    echo "The lane must be one of ${LANES[*]}, but is $1." >&2
    return 1
    ;;
  esac
}

# Each argument is COMMAND:PACKAGE. Installs the Debian packages whose commands are missing.
install_system_packages() {
  local pair packages=()
  for pair; do
    command -v "${pair%:*}" >/dev/null || packages+=("${pair#*:}")
  done
  if [ ${#packages[@]} -gt 0 ]; then
    apt-get update --quiet
    DEBIAN_FRONTEND=noninteractive apt-get install --quiet --yes --no-install-recommends "${packages[@]}"
  fi
}

# Changes to the lane's directory and activates its environment, both of which the first call creates. Installing
# rebuilds the bridge in the source tree, so lanes that run side by side cannot share one.
enter_lane() {
  local directory="$scratch/$1"
  configure_lane "$1"
  if [ ! -d "$directory" ]; then
    mkdir "$directory"
    tar --create --directory "$checkout" --exclude-vcs --exclude-from <(sed 's|/$||; s|^/|./|' "$checkout/.gitignore") . |
      tar --extract --directory "$directory"
  fi
  cd "$directory"
  # Optimizing mpi4py takes minutes. setup.py sets the bridge's optimization level itself.
  CFLAGS="-O0 -g0" source environment.sh
}

# Runs the tests in one process, so that their order is fixed and a failure that depends on it repeats.
run_tests() {
  tests/run.sh --extended -n 0 --durations 15 -p no:cacheprovider "$@"
}

step_names=()
step_pids=()

# `start_step NAME LANE COMMAND...` runs the command in that lane, in the background. It prints its output at its end.
start_step() {
  local name=$1 lane=$2 log="$scratch/step-${#step_pids[@]}.log"
  shift 2
  (
    start=$SECONDS
    trap 'printf "\n#### %s: exit status %d after %d s\n%s\n" "$name" $? $((SECONDS - start)) "$(cat "$log")"' EXIT
    (enter_lane "$lane"; "$@") >"$log" 2>&1
  ) &
  step_names+=("$name")
  step_pids+=($!)
}

failed_steps=()

wait_for_steps() {
  local index
  for index in "${!step_pids[@]}"; do
    wait "${step_pids[index]}" || failed_steps+=("${step_names[index]}")
  done
  step_names=()
  step_pids=()
}

report_result() {
  wait_for_steps
  if [ ${#failed_steps[@]} -gt 0 ]; then
    printf '\nFAILED: %s' "${failed_steps[@]}"
    printf '\nFailed after %d s.\n' $SECONDS
    return 1
  fi
  printf '\nPassed in %d s.\n' $SECONDS
}

lint_code() {
  ruff check .
  ruff format --check .
  mypy
  lint-imports --no-cache
}
