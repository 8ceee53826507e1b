#!/bin/bash
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --time=12:00:00

# Usage: sbatch train.sbatch train.py [ARGS]
# rankup takes the nodes, their order and the master address from Slurm, and starts a rank for each GPU.

# Keeps strangers out of the rendezvous.
RANKUP_TOKEN=$(head -c 16 /dev/urandom | base64)
export RANKUP_TOKEN

# Without --kill-after, a stall is reported but may hold the nodes until the time limit.
srun rankup run --kill-after 1800 --report "rankup-$SLURM_JOB_ID.html" "$@"
