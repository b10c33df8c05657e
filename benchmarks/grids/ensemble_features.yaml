# The ensemble and the baselines that need no CLIP, for docs/results.md. Name a feature file with --data.path.
configs: [gp_features.yaml]
shots: [4, 16]
seeds: [0, 1, 2]
blocks:
  - overlays: [[], methods/linear_probe.yaml, methods/gda.yaml, methods/ens_lp.yaml]
  - overrides:
      paper: {model.recipe: paper}
