# The GP ensemble on ImageNet, tested on ImageNet-A's 200 classes, with the paper's encoders.
method: gp_ensemble
data:
  dataset: imagenet_a
  shots: 16
  encoders: [clip_rn50, dino_rn50, moco_v3]
