# shellcheck shell=bash
# The router's tests start a Redis of their own, and relay a real desktop.
need_apt redis-server websockify x11vnc xvfb
