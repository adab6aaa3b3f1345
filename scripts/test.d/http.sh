# shellcheck shell=bash disable=SC2154
# The admin page in a real browser, and the API against its own OpenAPI document.
need_apt chromium chromium-driver fonts-dejavu-core
need_pip web selenium==4.38.0 schemathesis==4.4.4
sandbox_binary=${CARGO_TARGET_DIR:-target}/debug/sandbox
"$cache/pip-web/bin/python" sandbox-http/tests/browser/admin_page.py "$sandbox_binary"

# On the host backend and with creation off, no generated request can build, pull or start anything.
(
  home=$(mktemp -d)
  export SANDBOX_HOME=$home SANDBOX_POLICY_CREATE=false SANDBOX_TOKEN=token-for-schemathesis no_proxy=127.0.0.1
  coproc server { exec "$sandbox_binary" serve --backend host --port 0; }
  # The server writes to its home as it stops, so the folder is removed only after that.
  trap 'kill "$server_PID"; wait; rm -rf "$home"' EXIT
  read -r _ _ url <&"${server[0]}"
  cd "$home" || exit
  "$cache/pip-web/bin/schemathesis" run "$url/openapi.json" --url "$url" --header "Authorization: Bearer $SANDBOX_TOKEN" \
    --seed 1 --max-examples 25 --generation-database none --suppress-health-check all \
    --phases examples,coverage,fuzzing --request-timeout 120 \
    --checks not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance
)
