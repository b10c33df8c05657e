# Miao et al.'s table with generated training images, by both recipes and three baselines.
# Name their folder with --data.synthetic_path.
configs: [gp_imagenet.yaml]
overlays: [[], recipes/gp_paper.yaml, methods/ens_lp.yaml, methods/ens_lp_zero_shot.yaml, methods/ens_cafo.yaml]
shots: [1, 2, 4, 8, 16]
seeds: [0, 1, 2]
set: {data.synthetic_path: data/dalle_imagenet}
