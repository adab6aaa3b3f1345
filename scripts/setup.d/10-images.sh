# shellcheck shell=bash disable=SC2154
# The images sandbox-runner-test:debian and sandbox-runner-test:busybox, made without a registry.
need_apt bubblewrap busybox-static mmdebstrap openssl python3-venv socat
docker info >/dev/null 2>&1 || die "start a Docker daemon that this user may use"

make_debian_root() {
  mkdir -p "$cache/image-debian"
  bootstrap_debian bookworm "$cache/image-debian/root.tar" --include="$debian_packages"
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
