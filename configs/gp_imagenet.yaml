# The GP ensemble on ImageNet, with the paper's encoders.
method: gp_ensemble
data:
  dataset: imagenet
  shots: 16
  encoders: [clip_rn50, dino_rn50, moco_v3]
