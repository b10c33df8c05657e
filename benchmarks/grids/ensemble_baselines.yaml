# The ensemble and its further baselines on EuroSAT, for docs/results.md.
configs: [gp_eurosat.yaml]
overlays:
  - []
  - methods/linear_probe.yaml
  - methods/gda.yaml
  - methods/ens_lp.yaml
  - methods/ens_lp_zero_shot.yaml
  - methods/ens_cafo.yaml
  - methods/clip_adapter.yaml
shots: [1, 4, 16]
seeds: [0, 1, 2]
set: {data.encoders: [clip_rn50, "hf:facebook/dinov2-small"], data.max_val_images: 512}
