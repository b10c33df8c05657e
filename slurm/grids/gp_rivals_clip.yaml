# The baselines that use CLIP alone, on the eleven data sets of Miao et al. (2024).
configs:
  - gp_imagenet.yaml
  - gp_caltech101.yaml
  - gp_dtd.yaml
  - gp_eurosat.yaml
  - gp_fgvc_aircraft.yaml
  - gp_flowers102.yaml
  - gp_food101.yaml
  - gp_oxford_pets.yaml
  - gp_stanford_cars.yaml
  - gp_sun397.yaml
  - gp_ucf101.yaml
overlays:
  - methods/zero_shot.yaml
  - methods/linear_probe.yaml
  - methods/tip_adapter.yaml
  - methods/tip_adapter_f.yaml
  - methods/clip_adapter.yaml
  - methods/coop.yaml
shots: [1, 2, 4, 8, 16]
seeds: [0, 1, 2]
set: {data.encoders: [clip_rn50]}
