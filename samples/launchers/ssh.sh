#!/usr/bin/env bash
# Copies an executable to a board over ssh, runs it there and removes it, all in one connection.
#
#   nnpackage_run model.tflite --target cortex-a53 --launcher "ssh.sh [-F|-i|-J|-l|-o|-p VALUE]... DESTINATION"
#
# The options are ssh's. BOARD_DIR is a folder of the board where programs may run; the default is /tmp.
set -euo pipefail

options=()
while getopts F:i:J:l:o:p: option; do
    [[ $option != "?" ]] || exit 2
    options+=("-$option" "$OPTARG")
done
shift $((OPTIND - 1))
if (($# < 2)) || [[ ! -f $2 ]]; then
    echo "usage: ssh.sh [OPTIONS] DESTINATION EXECUTABLE [ARGUMENT]..." >&2
    exit 2
fi
destination=$1 executable=$2
shift 2

# Nothing follows the file until the executable has spoken, so head cannot take too much.
script='set -e; file=$(mktemp "$1/neurun.XXXXXX"); clean() { rm -f "$file"; }; trap clean EXIT; '
script+='trap "exit 1" HUP INT PIPE TERM; head -c "$2" >"$file"; [ $(wc -c <"$file") -eq "$2" ]; '
script+='chmod 700 "$file"; shift 2; "$file" "$@"'

# ssh hands one line to the board's shell, so each word is quoted for it.
command="exec sh -c"
for word in "$script" sh "${BOARD_DIR:-/tmp}" $(($(wc -c <"$executable"))) "$@"; do
    command+=" '${word//\'/\'\\\'\'}'"
done
exec ssh -T -e none -o BatchMode=yes -o ServerAliveInterval=15 "${options[@]}" -- "$destination" "$command" \
    < <(cat -- "$executable" -)
