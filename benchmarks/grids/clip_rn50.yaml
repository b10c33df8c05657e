# The GP ensemble with CLIP RN50 alone and no validation images, on whole published splits, for docs/papers.md.
configs: [gp_eurosat.yaml, gp_flowers102.yaml, gp_caltech101.yaml]
shots: [1, 4, 16]
seeds: [0, 1, 2]
overrides:
  cupl_layers: {data.encoders: [clip_rn50, "layers:clip_rn50"], data.sentences: cupl}
  template_layers: {data.encoders: [clip_rn50, "layers:clip_rn50"]}
  cupl: {data.encoders: [clip_rn50], data.sentences: cupl}
  template: {data.encoders: [clip_rn50]}
