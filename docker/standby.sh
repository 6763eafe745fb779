#!/bin/sh
# Runs a standby. The first time, its state is a copy of the backup that $1 names.
set -eu
backup=$1
shift
until [ -e state ]; do
    rm -rf restoring
    # The backup must outlast the copy: retention may delete it meanwhile.
    if source=$(realpath -eq "$backup") && cp -R "$source" restoring && [ -d "$source" ]; then
        sync -f restoring
        mv restoring state
    else
        echo "waiting for a backup at $backup" >&2
        sleep 5
    fi
done
exec ripplewalk run "$@"
