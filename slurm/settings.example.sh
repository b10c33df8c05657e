# Copy this to slurm/settings.sh, or name it with --settings. docs/clusters.md lists every setting.
# shellcheck shell=bash disable=SC2034,SC2016
FEWSHOT_ACCOUNT=my-project
FEWSHOT_PARTITION=gpu
FEWSHOT_REPORT_PARTITION=cpu
FEWSHOT_SETUP='source "$HOME/fewshot_gp/.venv/bin/activate"'
FEWSHOT_GPUS=1
FEWSHOT_MEMORY=32G
FEWSHOT_TIME=4:00:00
