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
#SBATCH --signal=B:USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

readonly STOPPED_BY_SIGUSR1=138 MACHINE_LOST=200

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

# Each node keeps its supervisor's process id and exit status in a folder of this name.
folder=$(mktemp -d)
trap 'rm -rf "$folder"' EXIT

# Ranks keep their node across restarts, where their memory snapshots are. `scancel --signal=USR1`
# reaches every process, and would kill torchrun before the ranks have saved unless it is ignored.
# shellcheck disable=SC2016
on_each_node='trap "" USR1; trap : TERM; (umask 077; mkdir -p "$0") || exit
    (echo $BASHPID >"$0/$SLURM_NODEID"
     exec stillframe run -- torchrun --node-rank="$SLURM_NODEID" "$@")
    status=$?; echo $status >"$0/status"; exit $status'

# Before the time limit Slurm signals only this shell, which signals only the supervisors.
# shellcheck disable=SC2016,SC2317
pass_on() {
    srun --overlap --kill-on-bad-exit=0 bash -c 'kill -USR1 "$(<"$0/$SLURM_NODEID")"' "$folder" || :
}
trap pass_on USR1

# If this shell died of SIGTERM, the job would end while the ranks are saving.
trap : TERM

# The first node to exit must not take down the ones that are still writing.
srun --kill-on-bad-exit=0 --wait=0 --cpus-per-task="$SLURM_CPUS_ON_NODE" \
    bash -c "$on_each_node" "$folder" "$@" &
training=$!

# A signal cuts `wait` short, so the status is asked for once the step is gone.
while kill -0 "$training" 2>/dev/null; do
    wait "$training" || true
done
status=0
wait "$training" || status=$?
# srun reports a task that was killed in place of all others, so this node's own status counts too.
if [[ $(cat "$folder/status" 2>/dev/null) == "$MACHINE_LOST" ]]; then
    status=$MACHINE_LOST
fi

# SIGTERM is scancel, which is final, or preemption, after which Slurm requeues by itself.
if ((status == STOPPED_BY_SIGUSR1 || status == MACHINE_LOST)); then
    echo "The time is nearly up, or a node is lost. Requeueing job $SLURM_JOB_ID." >&2
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
