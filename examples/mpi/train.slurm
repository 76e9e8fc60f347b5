#!/bin/bash
# Trains on all the tasks of an allocation. The arguments go to `ruda-np train`:
#
#     sbatch examples/mpi/train.slurm runs/corpus --data corpus/ --steps 100000
#
# Submit it again, on any number of nodes, to go on from the last checkpoint.

#SBATCH --job-name=ruda-np
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=4
#SBATCH --cpus-per-task=8
#SBATCH --time=04:00:00
# Five minutes before the time is up, every rank gets SIGUSR1, and the run saves.
#SBATCH --signal=USR1@300

set -euo pipefail
out=${1:?give the run folder, then any options of ruda-np train}
shift

# Load the cluster's MPI module before submitting, so that mpi4py finds the library that srun
# can start. `srun --mpi=list` shows the plugins: Open MPI needs pmix, and MPICH pmi2.
export SLURM_MPI_TYPE=${SLURM_MPI_TYPE:-pmix}

if [[ -d $out/checkpoint ]]; then
    set -- --resume "$@"
fi
srun --kill-on-bad-exit --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}" \
    ruda-np train --out "$out" "$@"
