# CDKT's four rows in the accuracy and calibration tables of Ke et al. (2023), by both recipes, on their schedules.
seeds: [0, 1, 2]
overlays: [[], recipes/cdkt_paper.yaml]
overrides:
  ml: {}
  ml_tau1: {model.temperature: 1.0}
blocks:
  - configs: [cdkt_cub.yaml, cdkt_mini_imagenet.yaml, cdkt_cross.yaml]
    shots: [1]
  - configs: [cdkt_cub.yaml, cdkt_cross.yaml]
    shots: [5]
    set: {trainer.max_epochs: 400}
  - configs: [cdkt_mini_imagenet.yaml]
    shots: [5]
    set: {trainer.max_epochs: 800}
  - configs: [cdkt_cub.yaml, cdkt_mini_imagenet.yaml, cdkt_cross.yaml]
    shots: [1, 5]
    set: {trainer.max_epochs: 800, model.objective: pl}
    overrides:
      pl: {}
      pl_tau1: {model.temperature: 1.0}
