# CDKT's base kernel, temperature, prior mean and number of sweeps, each changed alone in the paper's recipe.
# The values are ours, and no published figure is set beside them.
configs: [[cdkt_cub.yaml, recipes/cdkt_paper.yaml]]
seeds: [0, 1, 2]
overrides:
  - {}
  - {model.kernel: linear}
  - {model.kernel: rbf}
  - {model.kernel: matern}
  - {model.kernel: polynomial}
  - {model.temperature: 0.05}
  - {model.temperature: 0.1}
  - {model.temperature: 0.5}
  - {model.temperature: 1.0}
  - {model.prior_mean: -1.0}
  - {model.prior_mean: -5.0}
  - {model.learn_prior_mean: true}
  - {model.train_sweeps: 1}
  - {model.train_sweeps: 5}
  - {model.train_sweeps: 20}
blocks:
  - shots: [1]
  - shots: [5]
    set: {trainer.max_epochs: 400}
  - configs: [[cdkt_cross.yaml, recipes/cdkt_paper.yaml]]
    shots: [1]
  - configs: [[cdkt_cross.yaml, recipes/cdkt_paper.yaml]]
    shots: [5]
    set: {trainer.max_epochs: 400}
