"""Finding defects from good images alone: what `AnomalyDetector` and the commands share."""
