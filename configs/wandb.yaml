# An overlay for any config: also log to Weights & Biases. WANDB_MODE=offline needs no account.
# The run names itself, and shares a group with its other seeds.
trainer:
  logger:
    class_path: pytorch_lightning.loggers.WandbLogger
    init_args:
      project: fewshot_gp
