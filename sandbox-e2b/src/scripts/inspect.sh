# shellcheck shell=sh
# Prints a line of what the sandbox can do, and then the settings that it was made with, if it is ready.
has() { command -v "$1" >/dev/null; }
if has perl; then printf 'ports '; fi
if has Xvfb && has x11vnc && { has websockify || [ -x /opt/noVNC/utils/websockify/run ]; }; then printf desktop; fi
echo
cat /var/lib/sandbox-runner/settings 2>/dev/null || :
