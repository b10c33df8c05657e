# The baselines' rows in the tables of Ke et al. (2023), each on the schedule of CDKT's ML.
seeds: [0, 1, 2]
overlays:
  - methods/feature_transfer.yaml
  - methods/baseline_pp.yaml
  - methods/matchingnet.yaml
  - methods/protonet.yaml
  - methods/relationnet.yaml
  - methods/maml.yaml
  - methods/dkt.yaml
  - methods/bayesian_maml.yaml
  - methods/bayesian_maml_chaser.yaml
  - methods/abml.yaml
  - methods/ls_gibbs.yaml
  - methods/ove_pg.yaml
blocks:
  - &a {configs: [cdkt_cub.yaml, cdkt_mini_imagenet.yaml], shots: [1], set: {trainer.max_epochs: 600}}
  - &b {configs: [cdkt_cross.yaml], shots: [1], set: {trainer.max_epochs: 800}}
  - &c {configs: [cdkt_cub.yaml, cdkt_cross.yaml], shots: [5], set: {trainer.max_epochs: 400}}
  - &d {configs: [cdkt_mini_imagenet.yaml], shots: [5], set: {trainer.max_epochs: 800}}
  - <<: [*a, &pl {overlays: [methods/ls_gibbs.yaml, methods/ove_pg.yaml], overrides: {pl: {model.objective: pl}}}]
  - <<: [*b, *pl]
  - <<: [*c, *pl]
  - <<: [*d, *pl]
