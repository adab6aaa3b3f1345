# shellcheck shell=sh disable=SC2154,SC3045
# PID 1 of a container that has no guest. It reaps orphans, signals commands when it is told to,
# and ends the container by exiting. The functions of the wrapper's sweep.sh come before this text.
#
# It needs no child and never forks, so neither `kill -9 -1` nor a full pids table can stop it.
# It has the commands' uid, which lets it signal them, and another gid, which closes its /proc
# entry and its standard input to them.
#
#   $1  the idle limit in seconds, or 0      $2  the maximum lifetime in seconds
#
# A request is an empty line, then an id, a verb and its arguments. The answer is the id,
# a status and the idle limit.

idle=$1 lifetime=$2 ticker='' parked=''
exec 2>/dev/null

if read -r -t 60 _ </proc/uptime; then
  timed=builtin
elif [ -z "$BASH_VERSION" ] && command -v bash >/dev/null; then
  exec bash --norc -p -c 'eval "${3:-$_sr_run}"' "$0" "$@"
else
  timed=ticker
fi

# The kernel keeps from PID 1 only the signals that it has no handler for, and shells set their own.
trap '' HUP INT QUIT ILL TRAP ABRT BUS FPE USR1 SEGV USR2 PIPE ALRM TERM XCPU XFSZ VTALRM PROF SYS
trap 'woken=1' CHLD

clock() {
  read -r now _ </proc/uptime
  now=${now%.*}
}

# Only for an image whose one shell cannot read with a timeout. The ticker's death wakes us, and
# `command eval` makes a failed fork an ordinary failure.
keep_ticking() {
  if [ -z "$ticker" ] || ! kill -0 "$ticker"; then
    command eval '(while command -p sleep 1; do echo; done >/proc/1/fd/0) & ticker=$!'
  fi
}

# The daemon closes an exec's pipes soon after its process exits, and a background job would then
# die of SIGPIPE. So a wrapper stays for as long as its command has processes. Each entry of $parked
# is one of those, to spare a search while it lives, and the arguments of `obey`.
dismiss_wrappers() {
  entries=$parked parked=''
  for entry in $entries; do
    witness=${entry%%,*} entry=${entry#*,}
    if ! is_living "$witness"; then
      IFS=,
      # shellcheck disable=SC2086
      set -- $entry
      unset IFS
      # Asked twice, because a job that forks and exits during one search is missed by it.
      if ! obey look "$@" && ! obey look "$@"; then
        [ "$wrapper" = none ] || kill -KILL "$wrapper"
        continue
      fi
      witness=${living# }
      witness=${witness%% *}
    fi
    parked="$parked $witness,$entry"
  done
}

is_alone() {
  for pid in /proc/[0-9]*; do
    if [ "$pid" != /proc/1 ] && is_living "${pid#/proc/}"; then return 1; fi
  done
}

# One call kills them all at once, so no fork can outrun it.
kill_everything() {
  clock
  limit=$((now + 30))
  until is_alone; do
    kill -KILL -1
    clock
    [ "$now" -lt "$limit" ] || return 4
  done
}

serve() {
  id=$1
  shift
  case $1 in
    touch) ;;
    can-read) [ -r "$2" ] || [ -r "$3" ] ;;
    release) parked="$parked 0,$2,$3,$4,$5,$6" && dismiss_wrappers ;;
    hang-up) obey look "$2" "$3" "$4" "$5" "$6"; [ "$wrapper" = none ] || kill -KILL "$wrapper" ;;
    kill-all) kill_everything ;;
    *) obey "$@" ;;
  esac
  echo "$id $? $idle"
  clock
  active=$now
}

clock
began=$now active=$now last=$now failures=0 line='' announced=''
while :; do
  woken='' part=''
  [ "$timed" != ticker ] || keep_ticking
  # BusyBox drops what it has read when its time runs out. So only the empty line that announces
  # a request is read against the clock.
  if [ "$timed" = builtin ] && [ -z "$announced" ]; then read -r -t 1 part; else read -r part; fi
  status=$? line=$line$part announced=''
  if [ "$status" = 0 ]; then
    failures=0
    # shellcheck disable=SC2086
    if [ -n "$line" ]; then serve $line; else announced=1; fi
    line=''
  elif [ "$status" -le 128 ] && [ -z "$woken" ]; then
    failures=$((failures + 1))
  fi
  # Makes the shell collect the orphans that have exited.
  jobs >/dev/null

  # A timeout, a signal and the end of the input can look alike, but only the last repeats at once.
  clock
  [ "$now" = "$last" ] || failures=0
  last=$now
  [ "$failures" -lt 8 ] || exit 0
  if [ "$idle" != 0 ] && [ $((now - active)) -gt "$idle" ]; then exit 0; fi
  if [ $((now - began)) -gt "$lifetime" ]; then exit 0; fi
done
