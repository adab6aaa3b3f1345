# shellcheck shell=bash disable=SC2154
# The host backend again: as an ordinary user, and with the oldest bubblewrap that the distribution has.
host_tests=$(mktemp -d)
on_exit "as_root rm -rf '$host_tests'"
chmod 755 "$host_tests"
# The test programs are copied, because another user may not be able to enter the build folder.
cargo test --locked --no-run --quiet --message-format=json "${selection[@]}" |
  sed -n 's|.*"manifest_path":"[^"]*/sandbox-host/Cargo.toml".*"kind":\["test"\].*"executable":"\([^"]*\)".*|\1|p' |
  while read -r program; do install -m 755 "$program" "$host_tests/$(basename "${program%-*}")"; done

# Runs both test programs at once through the function $1, as their cases mostly wait. Further arguments filter them.
side_by_side() {
  local other status=0
  "$1" "$host_tests/host" --include-ignored --quiet --test-threads 4 "${@:2}" >"$host_tests/host.log" 2>&1 &
  other=$!
  "$1" "$host_tests/conformance" --include-ignored --quiet --test-threads 8 "${@:2}" || status=$?
  wait "$other" || status=$?
  cat "$host_tests/host.log"
  return "$status"
}

if [ "$(id -u)" = 0 ]; then
  say "the host backend as an ordinary user"
  install -d -o nobody "$host_tests/home"
  # Root's Rust toolchain is not this user's to read, so the user gets one where rustup would put it.
  toolchain=$host_tests/home/.rustup/toolchains/test
  install -d -m 755 "$toolchain"
  for part in bin lib; do
    cp -al "$(rustc --print sysroot)/$part" "$toolchain" 2>/dev/null || cp -a "$(rustc --print sysroot)/$part" "$toolchain"
  done
  as_nobody() {
    setpriv --reuid=nobody --regid=nogroup --clear-groups \
      env --default-signal --ignore-environment --chdir="$host_tests/home" HOME="$host_tests/home" \
      PATH="$toolchain/bin:$PATH" "$@"
  }
  side_by_side as_nobody
fi

fetch_oldest_bubblewrap() {
  local version
  as_root apt-get -qq -o DPkg::Lock::Timeout=600 -o Acquire::Retries=3 update
  version=$(apt-cache madison bubblewrap | awk '{ print $3 }' | sort -V | sed -n 1p)
  mkdir -p "$cache/bubblewrap"
  (cd "$cache/bubblewrap" && apt-get -qq -o Acquire::Retries=3 download "bubblewrap=$version" && dpkg-deb -x ./*.deb .)
}
once bubblewrap oldest fetch_oldest_bubblewrap
say "the host backend with $("$cache/bubblewrap/usr/bin/bwrap" --version)"
with_oldest() { env --default-signal SANDBOX_TEST_BWRAP="$cache/bubblewrap/usr/bin/bwrap" "$@"; }
side_by_side with_oldest bubblewrap::
