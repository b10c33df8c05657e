# The ablations of the GP ensemble's paper, each changed alone in its recipe, for docs/papers.md.
configs:
  - [gp_eurosat.yaml, recipes/gp_paper.yaml]
  - [gp_flowers102.yaml, recipes/gp_paper.yaml]
  - [gp_caltech101.yaml, recipes/gp_paper.yaml]
shots: [4]
seeds: [0, 1, 2]
set:
  data.encoders: [clip_rn50]
  data.max_val_images: 512 # Each step factors a matrix of the training and the validation rows.
overrides:
  whole: {}
  mean_zero: {model.mean: zero}
  mean_constant: {model.mean: constant}
  laplacian: {model.kernel: laplacian}
  matern: {model.kernel: matern}
  scalar_lengths: {model.lengths: scalar}
  marginal: {model.objective: marginal}
