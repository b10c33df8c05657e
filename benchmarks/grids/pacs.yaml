# Domain shift on PACS, for docs/papers.md: fit on photographs, and test on paintings, cartoons and sketches too.
configs: [gp_pacs.yaml]
shots: [16]
seeds: [0, 1, 2]
set: {data.encoders: [clip_rn50]}
blocks:
  - overlays: [[], methods/zero_shot.yaml, methods/tip_adapter_f.yaml, methods/linear_probe.yaml]
  - overrides:
      paper: {model.recipe: paper}
