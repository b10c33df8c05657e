# The ensemble and its rivals on images, for docs/results.md.
configs: [gp_eurosat.yaml]
overlays:
  - []
  - methods/zero_shot.yaml
  - methods/linear_probe.yaml
  - methods/gda.yaml
  - methods/ens_lp.yaml
  - methods/ens_lp_zero_shot.yaml
  - methods/ens_cafo.yaml
  - methods/tip_adapter.yaml
  - methods/tip_adapter_f.yaml
  - methods/clip_adapter.yaml
  - methods/coop.yaml
shots: [1, 8]
seeds: [0, 1, 2]
set: {data.encoders: [clip_rn50, "timm:resnet18.a1_in1k", "hf:facebook/dinov2-small"]}
blocks:
  - {}
  - overlays: [[]]
    overrides:
      paper: {model.recipe: paper}
