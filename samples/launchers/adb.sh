#!/usr/bin/env bash
# Copies an executable to an Android device, runs it there and removes it.
#
#   nnpackage_run model.tflite --target cortex-a76 --launcher adb.sh
#
# It needs Android 7 or later, whose shell keeps the streams apart and reports the exit status. ANDROID_SERIAL
# chooses the device. BOARD_DIR is a folder of it where programs may run; the default is /data/local/tmp.
set -euo pipefail

if [[ ! -f ${1-} ]]; then
    echo "usage: adb.sh EXECUTABLE [ARGUMENT]..." >&2
    exit 2
fi
executable=$1 file=${BOARD_DIR:-/data/local/tmp}/neurun.$$.$RANDOM$RANDOM
shift

# adb hands one line to the device's shell, so each word is quoted for it.
quoted() {
    for word; do
        printf "'%s' " "${word//\'/\'\\\'\'}"
    done
}

# Only the executable may use standard input and output. -T asks for no terminal, which would change bytes.
trap 'adb shell -n "$(quoted rm -f "$file")" &>/dev/null || true' EXIT
report=$(adb push "$executable" "$file" </dev/null 2>&1) || { echo "$report" >&2; exit 1; }
adb shell -T -e none "$(quoted chmod 700 "$file") && exec $(quoted "$file" "$@")"
