# The GP ensemble on FGVC-Aircraft, with the paper's encoders.
method: gp_ensemble
data:
  dataset: fgvc_aircraft
  shots: 16
  encoders: [clip_rn50, dino_rn50, moco_v3]
