# shellcheck shell=bash
# Shared by the scripts in this folder. Sourcing it moves to the repository's root.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

# Tools and images that are slow to make are kept here between runs.
cache=${SANDBOX_TEST_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/sandbox-runner-tests}
mkdir -p "$cache"

say() { printf '\n== %s (%d s)\n' "$*" "$SECONDS" >&2; }
die() { echo "error: $*" >&2 && exit 1; }

as_root() {
  if [ "$(id -u)" = 0 ]; then "$@"; else sudo "$@"; fi
}

# on_exit COMMAND: runs COMMAND when the script ends, the latest first.
exit_commands=()
on_exit() { exit_commands=("$1" "${exit_commands[@]}"); }
run_exit_commands() {
  local command
  for command in "${exit_commands[@]}"; do eval "$command" || true; done
}
trap run_exit_commands EXIT

# need_apt PACKAGE…: installs the Debian packages that are missing.
need_apt() {
  local package missing=()
  command -v dpkg-query >/dev/null || die "this needs Debian or Ubuntu, for the packages: $*"
  for package; do
    [ "$(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null)" = installed ] || missing+=("$package")
  done
  ((${#missing[@]})) || return 0
  say "installing ${missing[*]}"
  as_root apt-get -qq -o DPkg::Lock::Timeout=600 -o Acquire::Retries=3 update
  as_root env DEBIAN_FRONTEND=noninteractive apt-get -qq -y -o DPkg::Lock::Timeout=600 -o Acquire::Retries=3 \
    --no-install-recommends install "${missing[@]}" >/dev/null
}

# once NAME KEY COMMAND…: runs COMMAND to fill $cache/NAME, unless that was done for the same KEY.
once() {
  local folder=$cache/$1 key=$2
  shift 2
  (
    flock 9
    [ "$(cat "$folder/.made-from" 2>/dev/null)" != "$key" ] || exit 0
    say "preparing $(basename "$folder")"
    rm -rf "$folder"
    "$@" 9>&- >&2
    mkdir -p "$folder"
    echo "$key" >"$folder/.made-from"
  ) 9>"$folder.lock"
}

# need_pip NAME REQUIREMENT…: makes the virtual environment $cache/pip-NAME.
need_pip() {
  local name=pip-$1
  shift
  once "$name" "$*" make_venv "$cache/$name" "$@"
}
make_venv() {
  python3 -m venv "$1"
  "$1/bin/pip" install --quiet --disable-pip-version-check "${@:2}"
}

# need_conda NAME PACKAGE…: installs conda-forge packages in $cache/conda-NAME.
need_conda() {
  local name=conda-$1
  shift
  command -v micromamba >/dev/null || die "install micromamba, which fetches these from conda-forge: $*"
  once "$name" "$*" micromamba create --quiet --yes --prefix "$cache/$name" --channel conda-forge "$@"
}

# What the Debian test image has beyond the minimum.
# shellcheck disable=SC2034
debian_packages=bash,ca-certificates,curl,gcc,git,libc6-dev,procps,python3,python3-pip,python3-venv

# bootstrap_debian SUITE TARGET [OPTION…]: makes a minimal Debian, through this machine's mirror or proxy.
bootstrap_debian() {
  local mirror=() settings=() file
  if grep -qs '^ID=debian' /etc/os-release; then
    # shellcheck disable=SC2016
    mapfile -t mirror < <(apt-get indextargets --format '$(REPO_URI)' 'Label: Debian' | head -n 1)
  fi
  while read -r file; do settings+=("--aptopt=$file"); done < <(grep -ls Acquire:: /etc/apt/apt.conf.d/*prox* || true)
  as_root mmdebstrap --quiet --variant=minbase "${settings[@]}" "${@:3}" "$1" "$2" "${mirror[@]}"
}

# source_each FOLDER: runs the steps in scripts/FOLDER in this shell, in the order of their names.
source_each() {
  local step
  for step in "scripts/$1"/*.sh; do
    [ -e "$step" ] || continue
    say "$step"
    # shellcheck source=/dev/null
    . "$step"
  done
}
