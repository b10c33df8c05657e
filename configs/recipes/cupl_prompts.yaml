# Describe a benchmark's classes by CuPL's sentences together with the usual template, as APE's authors do.
# Use it after a benchmark's gp_*.yaml: --config gp_eurosat.yaml --config recipes/cupl_prompts.yaml
data:
  sentences: cupl
