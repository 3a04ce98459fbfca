#!/usr/bin/env bash
#SBATCH --nodes=2 --ntasks-per-node=1 --gpus-per-node=8 --requeue
# Usage: sbatch train.sbatch train.py [ARGUMENT...]
set -euo pipefail
head_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)

# The logdir must be one that every node sees. With --run, a requeued job continues its run.
exec healthpill watch --logdir pills --run "$SLURM_JOB_NAME-$SLURM_JOB_ID" --on_failure raise -- \
  srun --kill-on-bad-exit torchrun --nnodes "$SLURM_NNODES" --nproc-per-node "$SLURM_GPUS_ON_NODE" \
  --rdzv-backend c10d --rdzv-endpoint "$head_node:${MASTER_PORT:-29400}" --rdzv-id "$SLURM_JOB_ID" "$@"
