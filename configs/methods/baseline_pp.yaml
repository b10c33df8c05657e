# An overlay for any cdkt_*.yaml: a cosine classifier's features, with a new one in each episode.
method: baseline_pp
