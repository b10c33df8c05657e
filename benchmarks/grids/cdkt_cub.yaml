# CDKT and its baselines after 600 episodes, for docs/results.md.
configs: [cdkt_cub.yaml]
seeds: [0]
set: {trainer.max_epochs: 2, data.episodes_per_epoch: 300, data.val_episodes: 150, data.test_episodes: 600, data.image_size: 42}
blocks:
  - overlays:
      - []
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
  - overlays: [[], methods/ls_gibbs.yaml, methods/ove_pg.yaml]
    overrides:
      pl: {model.objective: pl}
