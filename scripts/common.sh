# What the scripts share. Sourcing it moves to the repository's root.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
root=$PWD
python=${PYTHON:-python3}
export PIP_DISABLE_PIP_VERSION_CHECK=1
unset PYTHONPATH

step() { printf '\n== %s (at %d s)\n' "$*" "$SECONDS"; }

fail() {
  echo "$0: $*" >&2
  exit 1
}

# Prints the comment at the top of the script.
usage() { sed -n '2,/^[^#]/s/^# \{0,1\}//p' "$root/scripts/$(basename "$0")"; }

# require COMMAND DEBIAN_PACKAGE
require() {
  command -v "$1" >/dev/null || fail "$1 is missing (Debian and Ubuntu: apt install $2)"
}

# Creates the environment in the folder $1, unless it is there, and puts it first on PATH.
use_venv() {
  require "$python" python3
  "$python" -c 'import sys; sys.exit(sys.version_info < (3, 10))' ||
    fail "$python is older than 3.10: set PYTHON to a newer one"
  if [[ ! -x $1/bin/pip ]]; then
    "$python" -m venv "$1" || fail "venv failed (Debian and Ubuntu: apt install python3-venv)"
  fi
  export PATH=$1/bin:$PATH
  pip install --quiet 'pip>=25.1' # for --group
}

# Installs those of the Debian packages that are missing, if this user may.
install_if_root() {
  if [[ $EUID != 0 ]] || ! command -v apt-get >/dev/null; then return; fi
  if [[ $(dpkg-query -W -f='${db:Status-Status}\n' "$@" 2>&1 | sort -u) == installed ]]; then
    return
  fi
  step "Installing $*"
  apt-get update -qq
  DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends "$@"
}

if command -v ccache >/dev/null; then
  export CMAKE_CXX_COMPILER_LAUNCHER=ccache CMAKE_CUDA_COMPILER_LAUNCHER=ccache
fi
