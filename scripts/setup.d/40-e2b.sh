# shellcheck shell=bash disable=SC2154
# The E2B test server shows its sandboxes this machine's /usr, so their programs are installed here.
need_apt curl git procps python3-venv websockify x11vnc xvfb
# Later versions may drop the two URL settings that point the SDK at a loopback server.
need_pip e2b e2b==2.68.0
export SANDBOX_TEST_E2B_PYTHON=$cache/pip-e2b/bin/python
