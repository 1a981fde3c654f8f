#!/bin/sh
# Runs `singa-py train` on MPI ranks, with the flags that MPICH or Open MPI needs.
set -eu

usage="usage: $0 -n RANKS [JOB] [options of singa-py train]
MPIEXEC may name the launcher, and MPIEXEC_FLAGS more flags for it, such as a host file."

refuse() {
    printf '%s\n' "$1" >&2
    exit 2
}

case ${1-} in
    -h | --help) printf '%s\n' "$usage"; exit ;;
    -n | -np) ;;
    *) refuse "$usage" ;;
esac
case ${2-} in '' | 0* | *[!0-9]*) refuse "$usage" ;; esac
ranks=$2
shift 2

singa=$(CDPATH='' cd -P -- "$(dirname -- "$0")/.." && pwd)/.venv/bin/singa-py
[ -x "$singa" ] || singa=$(command -v singa-py) ||
    refuse "singa-py is not installed. In its checkout, run: pip install '.[mpi]'"

# An mpiexec beside singa-py belongs to the MPI that its mpi4py loads.
mpiexec=$(dirname -- "$singa")/mpiexec
[ -x "$mpiexec" ] || mpiexec=mpiexec
mpiexec=$(command -v "${MPIEXEC:-$mpiexec}") ||
    refuse "${MPIEXEC:-mpiexec} was not found. Load your cluster's MPI, or run: pip install mpich"

# Ranks run threads, so they must not be bound to one core each.
case $("$mpiexec" --version 2>&1) in
    *"Open MPI"* | *OpenRTE*)
        flags="--bind-to none --oversubscribe"
        [ "$(id -u)" != 0 ] || flags="$flags --allow-run-as-root"
        ;;
    *HYDRA*) flags="-bind-to none" ;;
    *) flags= ;;
esac

set -f # The flags are split into words, but are not patterns.
exec "$mpiexec" $flags ${MPIEXEC_FLAGS-} -n "$ranks" "$singa" train "$@"
