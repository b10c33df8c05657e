#!/usr/bin/env bash
# Prepares one run here, then submits it on FEWSHOT_NODES nodes (2) of FEWSHOT_GPUS GPUs each.
# Usage: slurm/multi_node.sh [--dry-run] [--settings FILE] --config NAME [--key value ...]
set -euo pipefail
default_nodes=2
# shellcheck source=slurm/common.sh
source "$(dirname "$0")/common.sh"

$dry_run || in_environment fewshot_gp.prepare "$@" --download_only true
job=$(submit "${training_job[@]}" --job-name=fewshot --output=slurm-%j.log \
    "$FEWSHOT_SCRIPTS/train.sbatch" fewshot_gp.train "$@")
$dry_run || echo "Job $job logs to slurm-$job.log."
