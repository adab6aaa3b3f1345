# shellcheck shell=bash disable=SC2154
# The host backend again: as an ordinary user, and with the oldest bubblewrap that the distribution has.
host_tests=$(mktemp -d)
on_exit "as_root rm -rf '$host_tests'"
chmod 755 "$host_tests"
# The test programs are copied, because another user may not be able to enter the build folder.
cargo test --locked --no-run --quiet --message-format=json "${selection[@]}" |
  sed -n 's|.*"manifest_path":"[^"]*/sandbox-host/Cargo.toml".*"kind":\["test"\].*"executable":"\([^"]*\)".*|\1|p' |
  while read -r program; do install -m 755 "$program" "$host_tests/$(basename "${program%-*}")"; done

if [ "$(id -u)" = 0 ]; then
  say "the host backend as an ordinary user"
  install -d -o nobody "$host_tests/home"
  as_nobody() {
    setpriv --reuid=nobody --regid=nogroup --clear-groups \
      env --default-signal --ignore-environment --chdir="$host_tests/home" HOME="$host_tests/home" PATH="$PATH" "$@"
  }
  # The cases mostly wait.
  as_nobody "$host_tests/conformance" --include-ignored --quiet --test-threads 8
  # Root's Rust toolchain is not this user's to read.
  as_nobody "$host_tests/host" --include-ignored --quiet --skip cargo_tests_a_crate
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
for program in conformance host; do
  env --default-signal SANDBOX_TEST_BWRAP="$cache/bubblewrap/usr/bin/bwrap" \
    "$host_tests/$program" --include-ignored --quiet --test-threads 8 bubblewrap::
done
