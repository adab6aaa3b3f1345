# shellcheck shell=sh
# Waits for the end of some sandboxes, then stops their processes and removes what they leave. It runs in a session
# of its own, so that it outlives an owner that was killed.
#
#   janitor PREFIX EXPIRES [CGROUP_PARENT…]
#
# The sandboxes are those in the working directory whose names start with PREFIX. With an empty EXPIRES they end when
# the standard input does. Otherwise they end at that time, or at the one in PREFIX.idle, which callers keep moving.
prefix=${1:?} expires=$2
shift 2

# Forgets the process groups that have ended, before their ids can be used again. Only macOS records any.
prune() {
  for group in "$prefix"*.group-*; do
    [ ! -e "$group" ] || kill -s 0 -- "-${group##*-}" || rm -f "$group"
  done
}

# Prints the sandboxes of which a file or a cgroup is left.
names() {
  for entry in "$prefix"*; do
    [ ! -e "$entry" ] || echo "${entry%%.*}"
  done
  for parent; do
    for entry in "$parent/sandbox-runner-$prefix"*; do
      [ ! -e "$entry" ] || echo "${entry##*-}"
    done
  done
}

# Kills the processes of the sandbox $1, and fails if there was none.
kill_marked() {
  pids=$(grep -ls "^Max file locks .* $((0x$1)) " /proc/[0-9]*/limits | cut -d / -f 3)
  living=
  for pid in $pids; do
    grep -qs '^State:.*zombie' "/proc/$pid/status" || living=yes
    kill -s KILL "$pid"
  done
  [ "$living" ]
}

if [ -z "$expires" ]; then
  while read -r _; do :; done
else
  while read -r end <"$prefix.idle"; do
    [ "$end" -lt "$expires" ] || end=$expires
    left=$((end - $(date +%s)))
    [ "$left" -gt 0 ] || break
    [ -d /proc ] || [ "$left" -lt 5 ] || left=5
    sleep "$left"
    prune
  done
fi

for name in $(names "$@" | sort -u); do
  rm -f "$name.json"
  for group in "$name".group-*; do
    [ ! -e "$group" ] || kill -s KILL -- "-${group##*-}"
  done
  tries=0
  while [ -d /proc ] && [ $((tries += 1)) -le 500 ] && kill_marked "$name"; do sleep 0.02; done
  for parent; do
    [ ! -d "$parent/sandbox-runner-$name" ] || rmdir "$parent/sandbox-runner-$name" || {
      sleep 1
      rmdir "$parent/sandbox-runner-$name"
    }
  done
  # Tools such as Go leave folders that their owner must first make writable.
  rm -rf "$name" "$name".* || {
    find "$name" -type d ! -perm -700 -exec chmod u+rwx {} \;
    rm -rf "$name"
  }
done
