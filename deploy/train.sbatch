#!/bin/bash
# Trains across as many time limits as it takes. See docs/guides/deploy.md.
#
#   sbatch deploy/train.sbatch train.py sf://store1/run1
#
#SBATCH --job-name=train
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --time=4:00:00
#SBATCH --signal=USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

readonly STOPPED_BY_SIGUSR1=138

if (($# == 0)); then
    echo "There is nothing to run. Usage: sbatch train.sbatch SCRIPT [ARGUMENT...]" >&2
    exit 2
fi

# torchrun takes its options from these, unless it is given others.
nodes=$(scontrol show hostnames "$SLURM_JOB_NODELIST")
export PET_MASTER_ADDR=${nodes%%$'\n'*}
export PET_MASTER_PORT=${PET_MASTER_PORT:-$((20000 + SLURM_JOB_ID % 10000))}
export PET_NNODES=$SLURM_JOB_NUM_NODES
export PET_NPROC_PER_NODE=${PET_NPROC_PER_NODE:-gpu}

# Ranks keep their node across restarts, where their memory snapshots are. Slurm signals every
# process of a step, and SIGUSR1 would kill torchrun before the ranks have saved.
# shellcheck disable=SC2016
on_each_node='exec stillframe run -- \
    env --ignore-signal=USR1 torchrun --node-rank="$SLURM_NODEID" "$@"'

# If this shell died of SIGTERM, the job would end while the ranks are saving.
trap : TERM

# The first node to exit must not take down the ones that are still writing.
status=0
srun --kill-on-bad-exit=0 --wait=0 --cpus-per-task="$SLURM_CPUS_ON_NODE" \
    bash -c "$on_each_node" train "$@" || status=$?

# SIGTERM is scancel, which is final, or preemption, after which Slurm requeues by itself.
if ((status == STOPPED_BY_SIGUSR1)); then
    echo "Stopped before the time limit. Requeueing job $SLURM_JOB_ID." >&2
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
