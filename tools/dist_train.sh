#!/usr/bin/env bash
# Usage: dist_train.sh CONFIG PROCESSES [flags of train.py]
# On several machines, also set NNODES, NODE_RANK, MASTER_ADDR and PORT.
set -euo pipefail
if (($# < 2)); then
  echo "usage: $0 CONFIG PROCESSES [flags of train.py]" >&2
  exit 2
fi
exec "$(dirname "$0")/torchrun.sh" "$2" train.py "$1" "${@:3}"
