# Miao et al.'s ablations on ImageNet, each changed alone in the paper's recipe.
configs: [[gp_imagenet.yaml, recipes/gp_paper.yaml]]
shots: [1, 2, 4, 8, 16]
seeds: [0, 1, 2]
overrides:
  whole: {}
  mean_zero: {model.mean: zero}
  mean_constant: {model.mean: constant}
  laplacian: {model.kernel: laplacian}
  matern: {model.kernel: matern}
  scalar_lengths: {model.lengths: scalar}
  marginal: {model.objective: marginal}
  clip: {data.encoders: [clip_rn50]}
  clip_dino: {data.encoders: [clip_rn50, dino_rn50]}
  clip_moco: {data.encoders: [clip_rn50, moco_v3]}
  vit_b16: {data.encoders: [clip_vit_b16, dino_rn50, moco_v3]}
