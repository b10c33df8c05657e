# The GP ensemble's baselines with CLIP RN50, for docs/papers.md. Each has its paper's prompts, and most have 10 random
# crops of every training image. Those are slow to encode, so the two large data sets have one draw from 4 shots on.
set: {data.encoders: [clip_rn50], data.train_crops: 10, data.max_val_images: 1024}
overlays:
  - methods/zero_shot.yaml
  - methods/tip_adapter.yaml
  - methods/tip_adapter_f.yaml
  - methods/clip_adapter.yaml
  - methods/gda_zero_shot.yaml
  - methods/clap.yaml
  - methods/task_res.yaml
  - [methods/ape.yaml, recipes/cupl_prompts.yaml]
  - [methods/ape_t.yaml, recipes/cupl_prompts.yaml]
blocks:
  - configs: [gp_eurosat.yaml]
    shots: [1, 4, 16]
    seeds: [0, 1, 2]
  - configs: [gp_flowers102.yaml, gp_caltech101.yaml]
    shots: [1]
    seeds: [0, 1, 2]
  - configs: [gp_flowers102.yaml, gp_caltech101.yaml]
    shots: [4, 16]
    seeds: [0]
  # ProKeR and LP++ would take the mean of an image's crops, which their authors do not.
  - configs: [gp_eurosat.yaml, gp_flowers102.yaml, gp_caltech101.yaml]
    overlays: [methods/proker.yaml, methods/lp_pp.yaml]
    shots: [1, 4, 16]
    seeds: [0, 1, 2]
    set: {data.train_crops: 0}
