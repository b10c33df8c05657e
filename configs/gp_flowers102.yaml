# The GP ensemble on Flowers102, with the paper's encoders.
method: gp_ensemble
data:
  dataset: flowers102
  shots: 16
  encoders: [clip_rn50, dino_rn50, moco_v3]
