# The GP ensemble on DTD, with the paper's encoders.
method: gp_ensemble
data:
  dataset: dtd
  shots: 16
  encoders: [clip_rn50, dino_rn50, moco_v3]
