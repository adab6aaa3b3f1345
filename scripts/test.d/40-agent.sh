# shellcheck shell=bash disable=SC2154
# `sandbox mcp` under the official client, and the examples that are programs, on the host and on Docker.
cargo build --locked --quiet "${selection[@]}" --bins --examples
programs=${CARGO_TARGET_DIR:-target}/debug
agent_tests=$(mktemp -d)
on_exit "rm -rf '$agent_tests'"
debian=$(docker image inspect --format '{{.Id}}' sandbox-runner-test:debian)

say "sandbox mcp"
mcp_client() {
  SANDBOX_HOME=$agent_tests env --default-signal \
    "$SANDBOX_TEST_MCP_PYTHON" sandbox-cli/tests/mcp/client.py "$programs/sandbox" "$@"
}
mcp_client host
mcp_client docker --image "$debian"

say examples
for backend in host docker; do
  settings=(SANDBOX_HOME="$agent_tests" SANDBOX_BACKEND="$backend")
  [ "$backend" = host ] || settings+=(SANDBOX_IMAGE="$debian")
  transcript=$(env "${settings[@]}" "$programs/examples/tool_loop")
  [[ $transcript == *"[Exit code 1.]"*"[Exit code 0, no output.]"*"Modified: area.sh" ]] || die "tool_loop: $transcript"
  env "${settings[@]}" python3 scripts/test.d/session_service.py "$programs/examples/session_service"
done
