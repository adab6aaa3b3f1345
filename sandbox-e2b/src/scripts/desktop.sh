# shellcheck shell=sh
# Starts whichever part of the desktop is not running, and prints websockify's password once all of
# it listens. websockify accepts connections even while x11vnc is dead, so both are checked.
folder=/tmp/.sandbox-desktop-$(id -u)
[ -d "$folder" ] || mkdir -m 700 "$folder" || [ -d "$folder" ] || exit
cd "$folder" || exit
exec 9>lock
flock 9 || exit
[ -s secret ] || od -An -N24 -tx1 /dev/urandom | tr -d ' \n' >secret
export DISPLAY=:0

listens() { grep -qsE ":$(printf %04X "$1") 0+:0000 0A" /proc/net/tcp /proc/net/tcp6; }
shows() { grep -qs '/tmp/.X11-unix/X0$' /proc/net/unix; }

# launch NAME COMMAND…
launch() {
  log=$1.log
  shift
  (cd && exec setsid "$@") </dev/null >"$log" 2>&1 9>&- &
}

# await TEST…: waits until the test passes, or the program that was launched last has ended.
await() {
  until "$@"; do
    kill -0 $! 2>/dev/null || { tail -n 3 "$log" >&2 && exit 1; }
    sleep 0.1
  done
}

if ! shows; then
  rm -f /tmp/.X0-lock
  launch screen Xvfb :0 -screen 0 1280x800x24 -nolisten tcp -noreset
  await shows
  if command -v startxfce4 >/dev/null; then launch session startxfce4; fi
fi
if ! listens 5900; then
  launch vnc x11vnc -display :0 -rfbport 5900 -localhost -nopw -forever -shared -quiet
  await listens 5900
fi
if ! listens 6080; then
  launch relay "$(command -v websockify || echo /opt/noVNC/utils/websockify/run)" --heartbeat 30 \
    --auth-plugin websockify.auth_plugins.BasicHTTPAuth --auth-source "sandbox:$(cat secret)" 6080 127.0.0.1:5900
  await listens 6080
fi
cat secret
