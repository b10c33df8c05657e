#!/usr/bin/env bash
# One shard of predict or embed for each task of an array. Submitting it again carries on where it stopped.
# Usage: sbatch --array=1-8 --gres=gpu:1 --cpus-per-task=8 predict_array.sbatch predict MODEL images.txt --out parts
#SBATCH --ntasks=1
#SBATCH --requeue
#SBATCH --open-mode=append
eval "${FEWSHOT_SETUP:-}" || exit
set -uo pipefail
export HF_HUB_OFFLINE=${HF_HUB_OFFLINE:-1} PYTHONUNBUFFERED=1

: "${SLURM_ARRAY_TASK_ID:?Submit this as an array, such as --array=1-8.}"
# To repeat only some tasks, as in --array=3,7, set FEWSHOT_SHARDS to the number of all.
shards=${FEWSHOT_SHARDS:-$SLURM_ARRAY_TASK_MAX}
exec "${FEWSHOT_PYTHON:-python}" -m fewshot_gp "$@" --shard "$SLURM_ARRAY_TASK_ID/$shards"
