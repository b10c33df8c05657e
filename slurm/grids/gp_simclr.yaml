# Miao et al.'s encoder ablation with SimCLR. Its ResNet-50 must be in weights/simclr.pth, in torchvision's layout.
configs: [[gp_imagenet.yaml, recipes/gp_paper.yaml]]
shots: [1, 2, 4, 8, 16]
seeds: [0, 1, 2]
overrides:
  clip_simclr: {data.encoders: [clip_rn50, "simclr:weights/simclr.pth"]}
  all_four: {data.encoders: [clip_rn50, dino_rn50, moco_v3, "simclr:weights/simclr.pth"]}
