# The ensemble on whole published splits with CLIP ViT-B/16, for docs/results.md.
configs: [gp_eurosat.yaml, gp_flowers102.yaml, gp_caltech101.yaml]
shots: [1, 2, 4, 8, 16]
seeds: [0, 1, 2]
overrides:
  alone: {data.encoders: [clip_vit_b16]}
  dinov2: {data.encoders: [clip_vit_b16, "hf:facebook/dinov2-small"]}
