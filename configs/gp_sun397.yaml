# The GP ensemble on SUN397, with the paper's encoders.
method: gp_ensemble
data:
  dataset: sun397
  shots: 16
  encoders: [clip_rn50, dino_rn50, moco_v3]
