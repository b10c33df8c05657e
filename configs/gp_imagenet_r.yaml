# The GP ensemble on ImageNet, tested on ImageNet-R's 200 classes, with the paper's encoders.
method: gp_ensemble
data:
  dataset: imagenet_r
  shots: 16
  encoders: [clip_rn50, dino_rn50, moco_v3]
