# A W&B sweep of CDKT's settings on CUB. It maximises validation accuracy, and never a test figure.
#   wandb sweep --project fewshot_gp sweeps/cdkt.yaml
#   wandb agent THE_ID_THAT_IT_PRINTS
method: bayes
run_cap: 40
metric: {name: val/accuracy_best, goal: maximize}
command:
  - ${env}
  - ${interpreter}
  - -m
  - fewshot_gp.train
  - --config=cdkt_cub.yaml
  - --config=wandb.yaml
  - --trainer.max_epochs=60
  - ${args}
parameters:
  model.temperature: {distribution: log_uniform_values, min: 0.05, max: 1.0}
  model.prior_mean: {distribution: uniform, min: -5.0, max: 0.0}
  model.lr: {distribution: log_uniform_values, min: 0.0003, max: 0.003}
  model.weight_decay: {values: [0.0, 0.05, 0.3]}
  model.kernel: {values: [cosine, rbf, matern, polynomial]}
