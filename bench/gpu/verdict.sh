#!/bin/sh
# `make gpu-verdict` for a machine without make. --help lists the options.
root=$(cd "$(dirname "$0")/../.." && pwd)
PYTHONPATH=$root${PYTHONPATH:+:$PYTHONPATH} exec "${PYTHON:-python3}" -m bench.gpu "$@"
