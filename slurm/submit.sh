#!/usr/bin/env bash
# Prepares a grid here, then submits its unfinished tasks as an array, and a job that reports on them all.
# Usage: slurm/submit.sh GRID.yaml [--dry-run] [--settings FILE] [--out FOLDER] [--key value ...]
set -euo pipefail
# shellcheck source=slurm/common.sh
source "$(dirname "$0")/common.sh"

grid=${1:?Give a grid, such as slurm/grids/cdkt_table.yaml}
name=$(basename "$grid" .yaml)
if $dry_run; then
    printed=$(in_environment fewshot_gp.grid "$@" --dry_run)
    echo "$printed"
    plan=OUT/plans/PLAN.json
else
    printed=$(in_environment fewshot_gp.grid "$@" --plan)
    plan=$(sed -n 's/^plan: //p' <<<"$printed")
    [[ -f $plan ]] || { echo "$printed" && exit 1; }
fi
tasks=$(sed -n 's/^# to run: //p' <<<"$printed")
out=$(dirname "$(dirname "$plan")")
$dry_run || mkdir -p "$out/slurm"
logs=${out//%/%%}/slurm

after=()
if [[ $tasks != none ]]; then
    array=$(submit "${training_job[@]}" "--job-name=fewshot-$name" "--array=$tasks${FEWSHOT_AT_ONCE:+%$FEWSHOT_AT_ONCE}" \
        "--output=$logs/%A_%a.log" "$FEWSHOT_SCRIPTS/train.sbatch" fewshot_gp.grid "$plan")
    after=("--dependency=afterany:$array")
    $dry_run || echo "Job $array runs the tasks $tasks. Their logs are in $out/slurm."
fi
partition=${FEWSHOT_REPORT_PARTITION:-${FEWSHOT_PARTITION:-}}
report=$(submit "${every_job[@]}" ${partition:+"--partition=$partition"} "${after[@]}" "--job-name=fewshot-$name-report" \
    "--output=$logs/%j_report.log" "$FEWSHOT_SCRIPTS/report.sbatch" "$plan")
$dry_run || echo "Job $report then writes $out/report."
