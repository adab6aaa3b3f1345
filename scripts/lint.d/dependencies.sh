# shellcheck shell=bash disable=SC2154
need_conda deny cargo-deny=0.19.0
"$cache/conda-deny/bin/cargo-deny" --locked check --hide-inclusion-graph licenses bans sources

# The default features compile no TLS and no C.
default_set=$(cargo tree --locked --package sandbox-runner --edges normal,build --prefix none)
if grep -E '^(cc|ring|rustls|aws-lc-sys|openssl-sys) ' <<<"$default_set"; then
  die "the default features must stay free of these"
fi
