# The GP ensemble on ImageNet, tested on ImageNet-V2, with the paper's encoders.
method: gp_ensemble
data:
  dataset: imagenet_v2
  shots: 16
  encoders: [clip_rn50, dino_rn50, moco_v3]
