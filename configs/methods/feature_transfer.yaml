# An overlay for any cdkt_*.yaml: a plain classifier's features, with a new linear head in each episode.
method: feature_transfer
