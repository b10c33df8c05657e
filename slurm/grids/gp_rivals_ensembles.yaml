# The baselines that use all three encoders, on the eleven data sets of Miao et al. (2024), and with ViT-B/16.
overlays: [methods/ens_lp.yaml, methods/ens_lp_zero_shot.yaml, methods/ens_cafo.yaml]
shots: [1, 2, 4, 8, 16]
seeds: [0, 1, 2]
set: {data.sentences: paper}
blocks:
  - configs: &all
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
  - configs: *all
    overlays: [methods/gda.yaml]
  - configs: [gp_imagenet.yaml]
    overrides:
      vit_b16: {data.encoders: [clip_vit_b16, dino_rn50, moco_v3]}
