# The GP ensemble on Caltech101, with the paper's encoders.
method: gp_ensemble
data:
  dataset: caltech101
  shots: 16
  encoders: [clip_rn50, dino_rn50, moco_v3]
