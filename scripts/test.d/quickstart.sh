# shellcheck shell=bash
# The README's first command, with bubblewrap and as on a machine that lacks it.
for mechanism in bubblewrap landlock; do
  quickstart_home=$(mktemp -d)
  SANDBOX_HOME=$quickstart_home SANDBOX_HOST_MECHANISM=$mechanism "${CARGO_TARGET_DIR:-target}/debug/examples/quickstart" |
    tee "$quickstart_home/output"
  grep -q 'printed 42 and exited with 0' "$quickstart_home/output"
  grep -q 'outside the workspace exited with 1' "$quickstart_home/output"
  rm -rf "$quickstart_home"
done
