# Miao et al.'s shifted and outlying test sets, with their calibration table, by both recipes and three baselines.
overlays: [[], recipes/gp_paper.yaml, methods/ens_lp.yaml, methods/ens_lp_zero_shot.yaml, methods/ens_cafo.yaml]
shots: [16]
seeds: [0, 1, 2]
blocks:
  - configs: [gp_imagenet.yaml]
    set: {data.ood_paths: [imagenet_v2, imagenet_sketch, imagenet_a, imagenet_r]}
  - configs: [gp_stanford_cars.yaml]
    set: {data.ood_paths: [caltech101, dtd, eurosat, fgvc_aircraft, flowers102, food101, oxford_pets, sun397, ucf101]}
