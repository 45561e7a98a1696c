# Source this from bash. It activates a virtual environment that holds this checkout, and makes one if necessary.
#   MXREC_PYTHON        the Python to make it from (python3)
#   MXREC_VENV          where it goes (.venv in the checkout)
#   MXREC_EXTRAS        what goes into it (tensorflow,mpich,examples,test)
#   MXREC_REQUIREMENTS  further requirements, separated by spaces, such as "tensorflow-cpu==2.15.1"

# uv takes a fifth of pip's CPU time. It does not read pip's configuration, so a configured index rules it out.
mxrec_install_with_uv() {
  local python=$1
  shift
  ! "$python" -m pip config list | grep -Eq '\.(index-url|no-index)=' || return
  # uv is one binary, which also serves Python 3.7.
  "$python" -m pip install --quiet --disable-pip-version-check --only-binary :all: --ignore-requires-python uv || return
  # Python compiles each module on its first import, unless it may not keep the result.
  "${python%/*}/uv" pip install --quiet --python "$python" --only-binary xxhash \
    ${PYTHONDONTWRITEBYTECODE:+--compile-bytecode} "$@"
}

mxrec_install_with_pip() {
  local python=$1
  shift
  "$python" -m pip install --quiet --disable-pip-version-check --prefer-binary "$@"
}

mxrec_install() {
  local root=$1 venv=$2 extras=${MXREC_EXTRAS:-tensorflow,mpich,examples,test} fingerprint requirements
  fingerprint="$root $extras ${MXREC_REQUIREMENTS:-} $(cat "$root"/pyproject.toml "$root"/setup.py "$root"/ops/* | cksum)"
  if [ -f "$root/mx_rec/tf/ops/libmxrec_bridge.so" ] && [ "$(cat "$venv/installed" 2>/dev/null)" = "$fingerprint" ]; then
    return
  fi
  echo "Installing mx_rec[$extras] in $venv. The first time takes a minute or more." >&2
  [ -x "$venv/bin/pip" ] || "${MXREC_PYTHON:-python3}" -m venv "$venv" || return
  # Python 3.7 comes with a pip too old to resolve these, and 24.0 is the last that it can run.
  if "$venv/bin/python" -c 'import sys; sys.exit(sys.version_info >= (3, 8))'; then
    mxrec_install_with_pip "$venv/bin/python" pip==24.0 || return
  fi
  read -r -a requirements <<<"${MXREC_REQUIREMENTS:-}"
  set -- "$venv/bin/python" -e ".[$extras]" "${requirements[@]}"
  (cd "$root" && { mxrec_install_with_uv "$@" || mxrec_install_with_pip "$@"; }) &&
    echo "$fingerprint" >"$venv/installed"
}

MXREC_ROOT=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
MXREC_VENV=$(realpath -m "${MXREC_VENV:-$MXREC_ROOT/.venv}")
mxrec_install "$MXREC_ROOT" "$MXREC_VENV" && source "$MXREC_VENV/bin/activate"
