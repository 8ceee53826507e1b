#!/bin/bash
#SBATCH --nodes=3
#SBATCH --ntasks-per-node=1
#SBATCH --requeue
#SBATCH --no-kill
#SBATCH --open-mode=append

# Usage: sbatch --gpus-per-node=8 --time=7-0 recover.sbatch --nnodes 2 train.py [ARGS]
# The nodes beyond --nnodes are spares. When those run out, the job is requeued without the nodes at fault.

MOST_REQUEUES=10
reports="rankup-$SLURM_JOB_ID-${SLURM_RESTART_COUNT:-0}"
mkdir -p "$reports"
RANKUP_TOKEN=$(head -c 16 /dev/urandom | base64)
export RANKUP_TOKEN

# Slurm must not end the other tasks when one task or its node fails.
srun --no-kill --kill-on-bad-exit=0 --wait=0 \
    bash -c 'exec rankup run --recover --report "$0/$SLURM_PROCID.json" "$@"' "$reports" "$@"
status=$?

# srun's status is that of any task that was killed, even if the job went on without it.
# So node 0's report decides, or the next one if node 0 has left none.
first=$(ls -v "$reports" | head -1)
[[ $first ]] || exit $status
read -r status requeue blamed < <(python3 -c '
import json, sys
report = json.load(sys.stdin)
hosts = report["findings"][0]["hosts"] if report["findings"] else []
print(report["exit_status"], int(report["requeue"]), *hosts)' <"$reports/$first") || exit 1
if ((!requeue || ${SLURM_RESTART_COUNT:-0} >= MOST_REQUEUES)); then
    exit "$status"
fi

excluded=$(scontrol show job "$SLURM_JOB_ID" | sed -n 's/.*ExcNodeList=\([^ (]*\).*/\1/p')
for host in $blamed; do
    # Slurm knows a node by its short name.
    excluded+="${excluded:+,}${host%%.*}"
done

# Only a pending job's nodes can be changed, and the requeue sends this script SIGTERM.
trap '' TERM
scontrol requeue "$SLURM_JOB_ID"
scontrol update JobId="$SLURM_JOB_ID" ExcNodeList="$excluded"
