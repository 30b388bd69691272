#!/bin/bash
# Run a command as root with its own network, mounts, host name and processes: it can reach nothing
# outside, and whatever it starts ends with it. Its /run is empty.
set -euo pipefail

export TRIAL_IS_ISOLATED=1
# The last `exit` keeps the shell as process 1, which collects the daemons that end.
exec unshare --net --mount --uts --pid --fork --kill-child --mount-proc bash -c \
    'mount -t tmpfs none /run && hostname localhost && ip link set lo up && "$@"; exit' \
    isolated "$@"
