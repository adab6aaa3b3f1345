# shellcheck shell=sh disable=SC2016
# Exchanges a workspace's entries for those in $stage/new, by renames alone. It runs in the workspace.
#
# The name of one folder says how far it got, so that a run that was killed can be mended:
#   $stage/old       entries are on their way out, and go back
#   $stage/replaced  all of them are out, and the new ones come in
action=$1 stage=./$2 kept=$3

entries() {
  find "$1" -mindepth 1 -maxdepth 1 ! -name "${stage#./}" ! -name "$kept" ! -name lost+found -print0
}

is_empty() { [ -d "$1" ] && [ "$(entries "$1" | wc -c)" -eq 0 ]; }

# move FROM TO: moves every entry and overwrites none.
move() {
  entries "$1" | xargs -0 sh -c '[ $# -eq 0 ] || mv -n "$@" "$0"' "$2/" 2>/dev/null
  is_empty "$1" && return
  # A folder can be moved only by someone who may write to it.
  entries "$1" | xargs -0 sh -c 'for entry; do
    if [ -d "$entry" ] && [ ! -L "$entry" ] && [ ! -w "$entry" ] && chmod u+w "$entry"; then
      mv -n "$entry" "$0"
      [ -e "$entry" ] || entry=$0${entry##*/}
      chmod u-w "$entry"
    else
      mv -n "$entry" "$0"
    fi
  done' "$2/"
  is_empty "$1"
}

mend() {
  [ -e "$stage" ] || [ -L "$stage" ] || return 0
  if [ -d "$stage/old" ]; then
    move "$stage/old" . || return
  elif [ -d "$stage/replaced" ] && [ -d "$stage/new" ]; then
    move "$stage/new" . || return
  fi
  rm -rf "$stage" 2>/dev/null && return
  find "$stage" -type d ! -perm -700 -exec chmod u+rwx {} \;
  rm -rf "$stage"
}

case $action in
mend) mend ;;
prepare) mend && mkdir -p "$stage/old" "$stage/new" ;;
swap)
  if [ -d "$stage/old" ] && move . "$stage/old" && mv "$stage/old" "$stage/replaced"; then
    mend
  else
    mend
    exit 1
  fi
  ;;
esac
