# AnomalyDINO, a baseline for finding defects.
# Use it after gp_anomaly.yaml: --config gp_anomaly.yaml --config methods/anomaly_dino.yaml
method: anomaly_dino
