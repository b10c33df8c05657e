#!/usr/bin/env bash
# The tables and figures over a plan's tasks. Argument: the plan.
#SBATCH --ntasks=1
#SBATCH --time=30
eval "${FEWSHOT_SETUP:-}" || exit
exec "${FEWSHOT_PYTHON:-python}" -m fewshot_gp.grid "$1" --report_only
