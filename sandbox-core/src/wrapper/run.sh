# shellcheck shell=sh disable=SC2154,SC3045
# Runs one command and reports on it in band. It must work in dash, bash and BusyBox ash, and it
# forks only for the command. Every name starts with _sr_, so that no variable of the command's is
# overwritten. Whole-line comments and indentation are removed before it is sent.
#
# Given in the environment:
#   _sr_token    makes our reports distinct from the command's output
#   _sr_mark     the number by which sweep.sh knows the command's processes
#   _sr_dir      the working directory
#   _sr_path     the command's PATH, if it is not ours
#   _sr_script   shell text, or _sr_file, a file that holds it; with neither, "$@" is the command
#   _sr_stdin    set if the command gets our standard input
#   _sr_tty      arguments for stty, if this is a terminal
#   _sr_counters files in which to look for the kernel's count of out-of-memory kills
#   _sr_park     set if we must stay until we are killed, as the transport cuts the output when we exit

# A shell announces a child's death by signal on its own stderr, which is not the command's output.
exec 4>&2 2>/dev/null

# The command can make a shared pipe non-blocking, and a write to it then fails while it is full.
_sr_report() {
  for _sr_try in 1 1 1 2 5 10 10 30; do
    printf '\377%s %s;' "$_sr_token" "$*" && return
    sleep "$_sr_try"
  done
  return 1
}

_sr_refuse() {
  trap - EXIT
  _sr_report refused "$1"
  exit 125
}

# Looks for the program $1 in the search path $2. Sets _sr_found, or else _sr_why.
_sr_find() {
  _sr_why=missing
  case $1 in */*) _sr_rest=: ;; *) _sr_rest=$2: ;; esac
  while [ -n "$_sr_rest" ]; do
    _sr_found=${_sr_rest%%:*}
    _sr_rest=${_sr_rest#*:}
    case $1 in /*) _sr_found=$1 ;; *) _sr_found=${_sr_found:-.}/$1 ;; esac
    if [ -f "$_sr_found" ] && [ -x "$_sr_found" ]; then return 0; fi
    if [ -e "$_sr_found" ]; then _sr_why=denied; fi
  done
  return 1
}

_sr_count_oom() {
  _sr_oom=-
  for _sr_counter in $_sr_counters; do
    while read -r _sr_key _sr_value; do
      if [ "$_sr_key" = oom_kill ]; then _sr_oom=$_sr_value && return; fi
    done <"$_sr_counter"
  done
}

# Our pid, our start time and the CPU time of our finished children. The name holds no space.
_sr_read_stat() {
  _sr_stat=
  read -r _sr_stat </proc/self/stat
  # shellcheck disable=SC2086
  set -- $_sr_stat
  _sr_pid=${1:-0} _sr_since=${22:-0} _sr_ticks=$((${16:-0} + ${17:-0}))
}

# A failed fork ends a shell, and then the command has not started.
trap '_sr_refuse fork' EXIT
# Signals for the command's group or terminal reach us too. Unlike an ignored signal, a handled
# one is back at its default in the command.
trap : HUP INT QUIT TERM USR1 USR2 ALRM

if [ -n "$_sr_file" ]; then
  [ -r "$_sr_file" ] || _sr_refuse script
  exec 9<"$_sr_file"
  rm -f "$_sr_file"
fi

[ -d "$_sr_dir" ] || _sr_refuse directory
cd -P "$_sr_dir" || _sr_refuse directory-denied
unset OLDPWD

if [ $# = 0 ]; then
  _sr_find bash "$PATH" || _sr_found=/bin/sh
  if [ -n "$_sr_file" ]; then
    _sr_shell=$_sr_found
    _sr_find cat "$PATH" || _sr_refuse script
    set -- "$_sr_shell" -c "eval \"exec 9<&-; \$('$_sr_found' <&9)\"" "${_sr_shell##*/}"
  else
    # shellcheck disable=SC2016
    set -- "$_sr_found" -c 'eval "unset _sr_script; $_sr_script"' "${_sr_found##*/}"
  fi
else
  _sr_find "$1" "${_sr_path-$PATH}" || _sr_refuse "$_sr_why"
  # BusyBox prefers its own applets to the search path, and a leading dash would read as an option.
  case ${BB_ASH_VERSION:+-}$1 in -*) shift && set -- "$_sr_found" "$@" ;; esac
fi

if [ -n "$_sr_tty" ]; then
  # shellcheck disable=SC2086
  stty $_sr_tty
elif _sr_find setsid "$PATH"; then
  # In a session of its own, the command's `kill 0` reaches neither us nor the transport.
  set -- "$_sr_found" "$@"
fi

# Linux has not enforced the limit on file locks since 2.4, yet every descendant inherits it and
# anyone can read it. That makes it a mark which survives setsid, a double fork and `env -i`.
if [ -r /proc/self/limits ] && { ulimit -S -x "$_sr_mark" || ulimit -S -w "$_sr_mark"; }; then
  _sr_kind=limit
else
  _sr_kind=variable
  export SANDBOX_COMMAND_MARK="$_sr_mark"
fi

_sr_count_oom
_sr_oom_before=$_sr_oom
_sr_read_stat
_sr_began="$$ $_sr_since $_sr_kind"

# In the foreground, because a shell makes its background jobs ignore INT and QUIT.
(
  # When memory runs out, the kernel should pick the command and not what supervises it.
  echo 1000 >/proc/self/oom_score_adj
  _sr_read_stat
  _sr_report started "$_sr_pid" "$_sr_began"
  [ -n "$_sr_stdin" ] || exec </dev/null
  [ -z "${_sr_path+set}" ] || export PATH="$_sr_path"
  unset _sr_run _sr_token _sr_mark _sr_dir _sr_path _sr_file _sr_stdin _sr_tty _sr_counters _sr_park
  exec 2>&4 4>&-
  exec "$@"
)
_sr_status=$?
trap - EXIT

_sr_count_oom
[ "$_sr_oom" = - ] || _sr_oom=$((_sr_oom - _sr_oom_before))
_sr_read_stat
[ -n "$_sr_tty" ] || _sr_report ended >&4 || exit "$_sr_status"
_sr_report ended "$_sr_status" "$_sr_oom" "$_sr_ticks" || exit "$_sr_status"

if [ -n "$_sr_park" ] && [ -z "$_sr_tty" ]; then
  exec 9<&-
  cd / || :
  while kill -STOP $$; do :; done
fi
# Ctrl-C makes a terminal drop its unread output, so the report is repeated until it is heard.
while [ -n "$_sr_park" ] && { sleep 1 || [ $? -gt 128 ]; }; do
  _sr_report ended "$_sr_status" "$_sr_oom" "$_sr_ticks" || break
done
exit "$_sr_status"
