# shellcheck shell=bash disable=SC2154
# The admin page has no build step, so Deno only formats, lints and type-checks it.
need_pip deno deno==2.9.8
(
  cd sandbox-http/page || exit
  export DENO_NO_UPDATE_CHECK=1 DENO_DIR=$cache/deno
  "$cache/pip-deno/bin/deno" fmt --quiet --check
  "$cache/pip-deno/bin/deno" lint --quiet
  "$cache/pip-deno/bin/deno" check --quiet main.js
)
