#!/bin/sh
# Trains on MPI ranks, with the flags that MPICH or Open MPI needs, and restarts after a fault:
#
#     mpirun.sh -n RANKS [--hostfile FILE] [JOB] [options of singa-py train]
#
# It is `singa-py mpirun`, from the checkout's .venv if there is one. --help says more.
set -eu

singa=$(CDPATH='' cd -P -- "$(dirname -- "$0")/.." && pwd)/.venv/bin/singa-py
[ -x "$singa" ] || singa=$(command -v singa-py) || {
    echo "singa-py is not installed. In its checkout, run: pip install '.[mpi]'" >&2
    exit 2
}
exec "$singa" mpirun "$@"
