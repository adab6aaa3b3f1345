# shellcheck shell=bash
# The tools that the host backend's tests run inside its sandboxes.
need_apt bubblewrap curl gcc git libc6-dev python3-pip python3-venv
command -v node >/dev/null || need_apt nodejs
