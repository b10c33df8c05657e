# The GP ensemble on OxfordPets, with the paper's encoders.
method: gp_ensemble
data:
  dataset: oxford_pets
  shots: 16
  encoders: [clip_rn50, dino_rn50, moco_v3]
