# PatchCore, a baseline for finding defects.
# Use it after gp_anomaly.yaml: --config gp_anomaly.yaml --config methods/patchcore.yaml
method: patchcore
