# shellcheck shell=sh disable=SC2154
# Runs as root in a new sandbox. It makes the folders that commands expect, and keeps $settings
# for whoever attaches later. That file's presence says that the sandbox is ready.
set -e
id -u "$account" >/dev/null 2>&1 || { echo "the template has no account $account" >&2 && exit 1; }
mkdir -p /workspace /cache /var/lib/sandbox-runner
chown "$(id -u "$account"):$(id -g "$account")" /workspace /cache
(umask 077 && printf %s "$settings" >/var/lib/sandbox-runner/settings.new)
mv /var/lib/sandbox-runner/settings.new /var/lib/sandbox-runner/settings
