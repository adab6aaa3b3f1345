#!/bin/bash
# Keeps a test cluster up for as long as its standard input is open, so that the cluster ends with
# the program that asked for it, however that ends. Prints the state folder once it is ready.
#
#   k8s-hold.sh [ROOT_TAR]     the argument is that of k8s-up.sh
#
# SANDBOX_TEST_K8S_TOOLS names a folder with the Kubernetes programs, if they are not on PATH.
set -euo pipefail
export PATH=${SANDBOX_TEST_K8S_TOOLS:+$SANDBOX_TEST_K8S_TOOLS:}$PATH:/usr/sbin:/sbin
[ "$(id -u)" = 0 ] || exec sudo env PATH="$PATH" "$0" "$@"

scripts=$(dirname "$(realpath "$0")")
dir=$(mktemp -u /tmp/sandbox-k8s.XXXXXXXX)
trap '"$scripts/k8s-down.sh" "$dir"' EXIT
trap '' PIPE
"$scripts/k8s-up.sh" "$dir" "$@" >/dev/null </dev/null || { tail -n 20 "$dir"/log/* >&2; exit 1; }
echo "$dir"
cat >/dev/null
