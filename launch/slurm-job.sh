#!/usr/bin/env bash
# The job that slurm.sh submits: LAUNCH_FOLDER PRESET [RECIPE] out=DIR [key=value ...]
set -euo pipefail
here=$1
shift
source "$here/common.sh"

out=$(setting out "$@")
out=${out/#\~\//$HOME/}
job=$SLURM_JOB_ID
if [[ -n ${SLURM_ARRAY_TASK_ID:-} ]]; then
    out=$out/seed-$SLURM_ARRAY_TASK_ID
    set -- "$@" "seed=$SLURM_ARRAY_TASK_ID" "out=$out"
    [[ -z ${WANDB_RUN_ID:-} ]] || export WANDB_RUN_ID=$WANDB_RUN_ID-seed-$SLURM_ARRAY_TASK_ID
    # One task's own id is that of the whole array, and would stop and requeue all of them.
    job=${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID
fi

hosts=$(scontrol show hostnames "$SLURM_JOB_NODELIST")
export NODES=$SLURM_JOB_NUM_NODES MASTER_ADDR=${hosts%%$'\n'*} RESTARTS=${RESTARTS:-3}
unset NODE_RANK
# Versions of torchrun that read this wait for the checkpoint until the time limit. Others wait 30 seconds.
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=${TORCH_ELASTIC_SHUTDOWN_TIMEOUT:-$WARNING_SECONDS}

checkpoints() { echo "$out"/checkpoints/step-*; }
before=$(checkpoints)

# The signal goes through scancel, because srun would turn a SIGTERM into a SIGKILL.
warned=
trap 'warned=1; scancel --signal=TERM "$job" || true' USR1

srun --nodes="$NODES" --ntasks-per-node=1 --cpu-bind=none --kill-on-bad-exit=1 "$here/nodes.sh" "$@" &
step=$!
# The trap cuts a wait short, so the one that counts comes once srun has gone.
while kill -0 "$step" 2>/dev/null; do wait "$step" || true; done
code=0
wait "$step" || code=$?

if [[ -z $warned ]] || grep -qs '^ "status": "finished"' "$out/summary.json"; then
    exit "$code"
fi
if [[ $(checkpoints) == "$before" ]]; then
    fail "the time limit came before any new checkpoint, so the job is not requeued. Raise --time or WARNING_SECONDS."
fi
echo "the time limit is near: requeuing job $job" >&2
scontrol requeue "$job"
