# The GP ensemble on StanfordCars, with the paper's encoders.
method: gp_ensemble
data:
  dataset: stanford_cars
  shots: 16
  encoders: [clip_rn50, dino_rn50, moco_v3]
