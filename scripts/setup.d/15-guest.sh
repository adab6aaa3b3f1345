# shellcheck shell=bash
# What the tests of the guest run, inside and around it.
need_apt bubblewrap procps python3 util-linux
