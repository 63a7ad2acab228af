#!/usr/bin/env bash
# beside.sh FIRST SECOND: runs two shell commands at once, and fails if either does. FIRST may have
# deadlines to meet. SECOND runs at the lowest priority, and its output comes last.
set -uo pipefail

log=$(mktemp)
trap 'cat "$log"; rm "$log"' EXIT
(
    trap - INT QUIT # In the background they would be ignored.
    exec nice -n 19 bash -ec "$2"
) >"$log" 2>&1 &
status=0
bash -ec "$1" || status=$?
wait $! || status=$?
exit $status
