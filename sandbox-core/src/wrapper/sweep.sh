# shellcheck shell=sh
# Finds and signals the processes of one command. It uses only builtins, so it works while the
# pids limit is reached, and it must work in dash, bash and BusyBox ash.

# Sets state, parent, group, session, threads and born for the process $1.
read_stat() {
  stat=
  # The process chooses its name, which can hold newlines and brackets.
  while read -r piece; do stat=$stat$piece; done <"/proc/$1/stat"
  [ -n "$stat" ] || return 1
  # shellcheck disable=SC2086
  set -- ${stat##*) }
  state=$1 parent=$2 group=$3 session=$4 threads=${18} born=${20}
}

# A mark starts with its sandbox's digits, so those alone match all of the sandbox's commands.
is_marked() {
  if [ "$kind" != variable ]; then
    while read -r _ first second soft _; do
      case "$first $second $soft" in
        "file locks $mark"*) return 0 ;;
        "file locks "*) break ;;
      esac
    done <"/proc/$1/limits"
  fi
  if [ "$kind" != limit ]; then
    while read -r piece || [ -n "$piece" ]; do
      case $piece in *SANDBOX_COMMAND_MARK="$mark"*) return 0 ;; esac
    done <"/proc/$1/environ"
  fi
  return 1
}

is_living() {
  read_stat "$1" && { [ "$state" != Z ] || [ "$threads" -gt 1 ]; }
}

# A process that has lost the mark, as under sudo, is still known by its parent or its session.
is_ours() {
  case $known in *" $1 "* | *" $parent "* | *" $session "*) return 0 ;; esac
  [ "$born" -ge "$since" ] && is_marked "$1"
}

# Adds the command's living processes to $living, and succeeds if there were new ones. With the
# argument `freeze` it stops each at once, so that a fork loop cannot outrun the search.
gather() {
  grew=1
  for pid in "$leader" /proc/[0-9]*; do
    pid=${pid#/proc/}
    case " $wrapper $$$living" in *" $pid "*) continue ;; esac
    is_living "$pid" || continue
    is_ours "$pid" || continue
    if [ "$1" = freeze ]; then
      [ "$group" != "$pid" ] || kill -STOP "-$pid"
      kill -STOP "$pid"
    fi
    known="$known$pid " living="$living$pid " grew=0
  done
  return "$grew"
}

# Succeeds once none of the command's processes is left, and fails if some outlast half a minute.
kill_all() {
  read -r now _ </proc/uptime
  limit=$((${now%.*} + 30))
  while living=' ' && gather freeze; do
    while [ "${now%.*}" -lt "$limit" ] && gather freeze; do read -r now _ </proc/uptime; done
    for pid in $living; do kill -KILL "$pid"; done
    [ "${now%.*}" -lt "$limit" ] || return 1
    read -r now _ </proc/uptime
  done
}

# obey VERB MARK LEADER WRAPPER SINCE KIND [SIGNAL]
# Returns 0 for done, 3 if there was nothing to act on, and 4 if some process could not be killed.
obey() {
  mark=$2 leader=$3 wrapper=$4 since=$5 kind=$6 known=' ' living=' ' outcome=3
  # The pids come from inside the sandbox and may have been reused, so they count only if marked.
  if is_marked "$wrapper"; then known=" $wrapper "; else wrapper=none; fi
  case $1 in
    signal)
      if is_living "$leader" && is_ours "$leader"; then
        kill "-$7" "-$leader" || kill "-$7" "$leader"
        outcome=0
      fi
      ;;
    terminate)
      # The background jobs of a command that has ended are left alone.
      if is_living "$leader" && is_ours "$leader"; then
        gather look
        for pid in $living; do kill -TERM "$pid" && kill -CONT "$pid"; done
        outcome=0
      fi
      ;;
    look) if gather look; then outcome=0; fi ;;
    kill) if kill_all; then outcome=0; else outcome=4; fi ;;
  esac
  # A wrapper that the command has stopped could not report.
  [ "$wrapper" = none ] || kill -CONT "$wrapper"
  return "$outcome"
}
