# The GP ensemble on EuroSAT, with the paper's encoders.
method: gp_ensemble
data:
  dataset: eurosat
  shots: 16
  encoders: [clip_rn50, dino_rn50, moco_v3]
