#!/bin/sh
# A Slurm batch script that trains on every task of its allocation, over MPI:
#
#     sbatch --nodes 4 --ntasks-per-node 1 --cpus-per-task 16 --time 4:00:00 \
#         slurm.sh JOB --out DIR [options of singa-py train]
#
# Two minutes before the time limit the run saves, and the job goes back into the queue to resume.
# singa-py must be on PATH, and the job, its data and DIR on a file system that the nodes share.
#
#SBATCH --job-name=singa-py
#SBATCH --requeue
#SBATCH --signal=B:USR1@120
#SBATCH --open-mode=append
set -u
: "${SLURM_JOB_ID:?give this script to sbatch}"

# A shell holds traps back while a command runs in the foreground, but not while it waits.
singa-py mpirun -n "${SLURM_NTASKS:-$SLURM_JOB_NUM_NODES}" "$@" &
training=$!

# SIGTERM means that Slurm ends the job: it requeues one that it preempts, and scancel is final.
warned=false
trap 'warned=true; kill -TERM "$training"' USR1
trap 'kill -TERM "$training"' TERM
while wait "$training"; status=$?; [ "$status" -gt 128 ] && kill -0 "$training" 2>/dev/null; do
    :
done

if [ "$status" -eq 75 ] && "$warned"; then
    echo "singa-py: putting job $SLURM_JOB_ID back into the queue."
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
