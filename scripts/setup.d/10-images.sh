# shellcheck shell=bash disable=SC2154
# The images sandbox-runner-test:debian and sandbox-runner-test:busybox, made without a registry.
need_apt bubblewrap busybox-static mmdebstrap openssl python3-venv socat
docker info >/dev/null 2>&1 || die "start a Docker daemon that this user may use"

debian_packages=bash,ca-certificates,curl,gcc,git,libc6-dev,procps,python3,python3-pip,python3-venv

make_debian_root() {
  mkdir -p "$cache/image-debian"
  # The machine's own apt sources and settings, so that its mirror or proxy is used.
  local sources=() settings=() file
  for file in /etc/apt/sources.list /etc/apt/sources.list.d/debian.sources; do
    [ ! -s "$file" ] || sources+=("$file")
  done
  grep -qs '^ID=debian' /etc/os-release || sources=()
  while read -r file; do settings+=("--aptopt=$file"); done < <(grep -ls Acquire:: /etc/apt/apt.conf.d/*prox* || true)
  as_root mmdebstrap --quiet --variant=minbase --include="$debian_packages" "${settings[@]}" \
    bookworm "$cache/image-debian/root.tar" "${sources[@]}"
}

make_busybox_root() {
  local root=$cache/image-busybox/root applet
  mkdir -p "$root"/{bin,etc,tmp,root}
  cp "$(command -v busybox)" "$root/bin/busybox"
  for applet in $(busybox --list); do [ -e "$root/bin/$applet" ] || ln -s busybox "$root/bin/$applet"; done
  echo 'root:x:0:0:root:/root:/bin/sh' >"$root/etc/passwd"
  echo 'root:x:0:' >"$root/etc/group"
  tar -C "$root" --owner=0 --group=0 -cf "$root.tar" .
}

once image-debian "$debian_packages" make_debian_root
once image-busybox 1 make_busybox_root
for name in debian busybox; do
  docker image inspect "sandbox-runner-test:$name" >/dev/null 2>&1 ||
    docker import --change 'ENV PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin' \
      "$cache/image-$name/root.tar" "sandbox-runner-test:$name" >/dev/null
done
