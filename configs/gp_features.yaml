# The GP ensemble on a feature file: --data.path FILE.npz. It trains on all rows unless --data.shots is given.
method: gp_ensemble
data:
  dataset: features
  shots: null
