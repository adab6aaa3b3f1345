# shellcheck shell=bash
# The registry that the tests of `sandbox profile` start on loopback.
command -v docker-registry >/dev/null || need_apt docker-registry
