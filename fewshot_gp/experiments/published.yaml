# Published figures, and the protocols that they belong to. Accuracies are in percent.
#
# A run is a candidate for a row if it has all of the `run` values of the row and of its paper. It is compared if it
# also has their `protocol` values. Keys are those of a run's task, or its own keys; null means unset.
# Figures go by shots, and then by our metric of the same definition.

- paper: Ke et al. (2023)
  # Their ± is the standard deviation over 5 batches of 600 episodes. Their ECE and MCE are after calibration.
  spread: accuracy_batch_std
  protocol: {backbone: conv4, ways: 5, queries: 16, image_size: 84, test_episodes: 3000, data.rotated_classes: false}
  rows:
    - name: CDKT, ML, τ < 1
      run: {method: cdkt, objective: ml, tempered: true}
      protocol: &unaided {model.initial_model: null, model.average_mirrored: null}
      figures:
        cub:
          1: {training_episodes: 60000, accuracy: [65.21, 0.45]}
          5: {training_episodes: 40000, accuracy: [79.10, 0.33], ece: 0.005, mce: 0.036}
        mini_imagenet:
          1: {training_episodes: 60000, accuracy: [47.54, 0.21]}
          5: {training_episodes: 80000, accuracy: [63.79, 0.15], ece: 0.009, mce: 0.015}
        cross:
          1: {training_episodes: 80000, accuracy: [40.43, 0.43]}
          5: {training_episodes: 40000, accuracy: [55.72, 0.45], ece: 0.007, mce: 0.020}
    - name: CDKT, ML, τ = 1
      run: {method: cdkt, objective: ml, tempered: false}
      protocol: *unaided
      figures:
        cub:
          1: {training_episodes: 60000, accuracy: 60.85}
          5: {training_episodes: 40000, accuracy: 75.98}
        mini_imagenet:
          1: {training_episodes: 60000, accuracy: 43.50}
          5: {training_episodes: 80000, accuracy: 59.69}
        cross:
          1: {training_episodes: 80000, accuracy: 35.57}
          5: {training_episodes: 40000, accuracy: 52.42}
    - name: CDKT, PL, τ < 1
      run: {method: cdkt, objective: pl, tempered: true}
      protocol: {<<: *unaided, training_episodes: 80000}
      figures:
        cub: {1: {accuracy: 59.49}, 5: {accuracy: 76.95, ece: 0.018, mce: 0.223}}
        mini_imagenet: {1: {accuracy: 44.97}, 5: {accuracy: 60.87, ece: 0.025, mce: 0.140}}
        cross: {1: {accuracy: 39.18}, 5: {accuracy: 56.18, ece: 0.010, mce: 0.029}}
    - name: CDKT, PL, τ = 1
      run: {method: cdkt, objective: pl, tempered: false}
      protocol: {<<: *unaided, training_episodes: 80000}
      figures:
        cub: {1: {accuracy: 52.91}, 5: {accuracy: 73.34}}
        mini_imagenet: {1: {accuracy: 40.29}, 5: {accuracy: 60.23}}
        cross: {1: {accuracy: 37.62}, 5: {accuracy: 54.32}}
    # The baselines' own budgets are not given, so they are compared on the schedule of CDKT's ML.
    - name: ProtoNet
      run: {method: protonet}
      figures:
        cub:
          1: {training_episodes: 60000, accuracy: 52.52}
          5: {training_episodes: 40000, accuracy: 75.93, ece: 0.034, mce: 0.059}
        mini_imagenet:
          1: {training_episodes: 60000, accuracy: 44.19}
          5: {training_episodes: 80000, accuracy: 64.07, ece: 0.035, mce: 0.050}
        cross:
          1: {training_episodes: 80000, accuracy: 33.27}
          5: {training_episodes: 40000, accuracy: 52.16, ece: 0.009, mce: 0.025}
    - name: Feature Transfer
      run: {method: feature_transfer}
      figures:
        cub:
          1: {training_episodes: 60000, accuracy: 46.19}
          5: {training_episodes: 40000, accuracy: 68.40, ece: 0.187, mce: 0.250}
        mini_imagenet:
          1: {training_episodes: 60000, accuracy: 39.51}
          5: {training_episodes: 80000, accuracy: 60.51, ece: 0.368, mce: 0.641}
        cross:
          1: {training_episodes: 80000, accuracy: 32.77}
          5: {training_episodes: 40000, accuracy: 50.34, ece: 0.275, mce: 0.646}
    - name: Baseline++
      run: {method: baseline_pp}
      figures:
        cub:
          1: {training_episodes: 60000, accuracy: 61.75}
          5: {training_episodes: 40000, accuracy: 78.51, ece: 0.421, mce: 0.502}
        mini_imagenet:
          1: {training_episodes: 60000, accuracy: 47.15}
          5: {training_episodes: 80000, accuracy: 66.18, ece: 0.395, mce: 0.598}
        cross:
          1: {training_episodes: 80000, accuracy: 39.19}
          5: {training_episodes: 40000, accuracy: 57.31, ece: 0.315, mce: 0.537}
    - name: MatchingNet
      run: {method: matchingnet}
      figures:
        cub:
          1: {training_episodes: 60000, accuracy: 60.19}
          5: {training_episodes: 40000, accuracy: 75.11, ece: 0.023, mce: 0.031}
        mini_imagenet:
          1: {training_episodes: 60000, accuracy: 48.25}
          5: {training_episodes: 80000, accuracy: 62.71, ece: 0.019, mce: 0.043}
        cross:
          1: {training_episodes: 80000, accuracy: 36.98}
          5: {training_episodes: 40000, accuracy: 50.72, ece: 0.030, mce: 0.079}
    - name: RelationNet
      run: {method: relationnet}
      figures:
        cub:
          1: {training_episodes: 60000, accuracy: 62.52}
          5: {training_episodes: 40000, accuracy: 78.22, ece: 0.438, mce: 0.593}
        mini_imagenet:
          1: {training_episodes: 60000, accuracy: 48.76}
          5: {training_episodes: 80000, accuracy: 64.20, ece: 0.330, mce: 0.596}
        cross:
          1: {training_episodes: 80000, accuracy: 37.13}
          5: {training_episodes: 40000, accuracy: 51.76, ece: 0.234, mce: 0.554}
    - name: MAML
      run: {method: maml}
      figures:
        cub:
          1: {training_episodes: 60000, accuracy: 56.11}
          5: {training_episodes: 40000, accuracy: 74.84}
        mini_imagenet:
          1: {training_episodes: 60000, accuracy: 45.39}
          5: {training_episodes: 80000, accuracy: 61.58}
        cross:
          1: {training_episodes: 80000, accuracy: 34.01}
          5: {training_episodes: 40000, accuracy: 48.83}
    - name: DKT, cosine
      run: {method: dkt, model.kernel: cosine}
      figures:
        cub:
          1: {training_episodes: 60000, accuracy: 63.37}
          5: {training_episodes: 40000, accuracy: 77.73, ece: 0.187, mce: 0.250}
        mini_imagenet:
          1: {training_episodes: 60000, accuracy: 48.64}
          5: {training_episodes: 80000, accuracy: 62.85, ece: 0.287, mce: 0.446}
        cross:
          1: {training_episodes: 80000, accuracy: 40.22}
          5: {training_episodes: 40000, accuracy: 55.65, ece: 0.236, mce: 0.426}
    - name: Bayesian MAML
      run: {method: bayesian_maml}
      figures:
        cub:
          1: {training_episodes: 60000, accuracy: 55.93}
          5: {training_episodes: 40000, accuracy: 72.87, ece: 0.018, mce: 0.047}
        mini_imagenet:
          1: {training_episodes: 60000, accuracy: 44.46}
          5: {training_episodes: 80000, accuracy: 62.60, ece: 0.027, mce: 0.049}
        cross:
          1: {training_episodes: 80000, accuracy: 33.52}
          5: {training_episodes: 40000, accuracy: 51.35, ece: 0.048, mce: 0.077}
    - name: Bayesian MAML (Chaser)
      run: {method: bayesian_maml_chaser}
      figures:
        cub:
          1: {training_episodes: 60000, accuracy: 53.93}
          5: {training_episodes: 40000, accuracy: 71.16, ece: 0.047, mce: 0.104}
        mini_imagenet:
          1: {training_episodes: 60000, accuracy: 43.74}
          5: {training_episodes: 80000, accuracy: 59.23, ece: 0.010, mce: 0.071}
        cross:
          1: {training_episodes: 80000, accuracy: 36.22}
          5: {training_episodes: 40000, accuracy: 51.53, ece: 0.066, mce: 0.260}
    - name: ABML
      run: {method: abml}
      figures:
        cub:
          1: {training_episodes: 60000, accuracy: 49.57}
          5: {training_episodes: 40000, accuracy: 68.94}
        mini_imagenet:
          1: {training_episodes: 60000, accuracy: 37.65}
          5: {training_episodes: 80000, accuracy: 56.08}
        cross:
          1: {training_episodes: 80000, accuracy: 29.35}
          5: {training_episodes: 40000, accuracy: 45.74}
    - name: Logistic-softmax Gibbs, ML
      run: {method: ls_gibbs, objective: ml}
      figures:
        cub:
          1: {training_episodes: 60000, accuracy: 60.23}
          5: {training_episodes: 40000, accuracy: 74.58, ece: 0.371, mce: 0.478}
        mini_imagenet:
          1: {training_episodes: 60000, accuracy: 46.75}
          5: {training_episodes: 80000, accuracy: 59.93, ece: 0.277, mce: 0.490}
        cross:
          1: {training_episodes: 80000, accuracy: 36.41}
          5: {training_episodes: 40000, accuracy: 50.33, ece: 0.220, mce: 0.513}
    - name: Logistic-softmax Gibbs, PL
      run: {method: ls_gibbs, objective: pl}
      figures:
        cub:
          1: {training_episodes: 60000, accuracy: 60.07}
          5: {training_episodes: 40000, accuracy: 78.14, ece: 0.024, mce: 0.038}
        mini_imagenet:
          1: {training_episodes: 60000, accuracy: 47.05}
          5: {training_episodes: 80000, accuracy: 66.01, ece: 0.026, mce: 0.041}
        cross:
          1: {training_episodes: 80000, accuracy: 36.73}
          5: {training_episodes: 40000, accuracy: 56.70, ece: 0.022, mce: 0.042}
    - name: One-vs-each Pólya-Gamma GP, ML
      run: {method: ove_pg, objective: ml}
      figures:
        cub:
          1: {training_episodes: 60000, accuracy: 63.98}
          5: {training_episodes: 40000, accuracy: 77.44, ece: 0.026, mce: 0.043}
        mini_imagenet:
          1: {training_episodes: 60000, accuracy: 50.02}
          5: {training_episodes: 80000, accuracy: 64.58, ece: 0.026, mce: 0.039}
        cross:
          1: {training_episodes: 80000, accuracy: 39.66}
          5: {training_episodes: 40000, accuracy: 55.71, ece: 0.049, mce: 0.066}
    - name: One-vs-each Pólya-Gamma GP, PL
      run: {method: ove_pg, objective: pl}
      figures:
        cub:
          1: {training_episodes: 60000, accuracy: 60.11}
          5: {training_episodes: 40000, accuracy: 79.07, ece: 0.005, mce: 0.023}
        mini_imagenet:
          1: {training_episodes: 60000, accuracy: 48.00}
          5: {training_episodes: 80000, accuracy: 67.14, ece: 0.008, mce: 0.016}
        cross:
          1: {training_episodes: 80000, accuracy: 37.49}
          5: {training_episodes: 40000, accuracy: 57.23, ece: 0.020, mce: 0.032}

- paper: Miao et al. (2024)
  # Their ECE and TACE are of raw outputs. They give no settings for TACE.
  rows:
    - name: GP ensemble
      run: {method: gp_ensemble, encoders: [clip_rn50, dino_rn50, moco_v3], synthetic: false}
      protocol: &unablated {model.mean: null, model.kernel: null, model.lengths: null, model.objective: null}
      figures:
        imagenet:
          1: {accuracy: 63.07}
          2: {accuracy: 65.17}
          4: {accuracy: 67.50}
          8: {accuracy: 69.31}
          16:
            accuracy: 70.77
            ece_raw: 0.0786
            tace_raw: 0.0169
            ood/imagenet_v2/accuracy: 61.30
            ood/imagenet_sketch/accuracy: 36.58
            ood/imagenet_sketch/auroc_variance: 0.8545
        imagenet_v2: {16: {accuracy: 61.30}}
        imagenet_sketch: {16: {accuracy: 36.58}}
    - name: GP ensemble, ViT-B/16
      run: {method: gp_ensemble, encoders: [clip_vit_b16, dino_rn50, moco_v3], synthetic: false}
      protocol: *unablated
      figures:
        imagenet: {1: {accuracy: 70.70}, 2: {accuracy: 71.48}, 4: {accuracy: 72.62}, 8: {accuracy: 73.96}, 16: {accuracy: 75.22}}
    - name: GP ensemble, synthetic images
      run: {method: gp_ensemble, encoders: [clip_rn50, dino_rn50, moco_v3], synthetic: true}
      protocol: {<<: *unablated, data.synthetic_shots: null}
      figures:
        imagenet: {1: {accuracy: 67.32}, 2: {accuracy: 67.93}, 4: {accuracy: 68.65}, 8: {accuracy: 69.56}, 16: {accuracy: 70.83}}
    - name: Linear probe
      run: {method: linear_probe, encoders: [clip_rn50], synthetic: false}
      figures:
        imagenet: {1: {accuracy: 22.17}, 2: {accuracy: 31.90}, 4: {accuracy: 41.20}, 8: {accuracy: 49.52}, 16: {accuracy: 56.13}}
    - name: Ens-LP
      run: {method: ens_lp, encoders: [clip_rn50, dino_rn50, moco_v3], synthetic: false}
      figures:
        imagenet:
          1: {accuracy: 40.25}
          2: {accuracy: 49.79}
          4: {accuracy: 57.42}
          8: {accuracy: 62.28}
          16:
            accuracy: 66.31
            ece_raw: 0.1489
            tace_raw: 0.0462
            ood/imagenet_v2/accuracy: 55.08
            ood/imagenet_sketch/accuracy: 24.76
            ood/imagenet_sketch/auroc_confidence: 0.8249
    - name: Ens-LP, ViT-B/16
      run: {method: ens_lp, encoders: [clip_vit_b16, dino_rn50, moco_v3], synthetic: false}
      figures:
        imagenet: {1: {accuracy: 41.60}, 2: {accuracy: 51.75}, 4: {accuracy: 59.82}, 8: {accuracy: 65.42}, 16: {accuracy: 69.86}}
    - name: Ens-LP, synthetic images
      run: {method: ens_lp, encoders: [clip_rn50, dino_rn50, moco_v3], synthetic: true}
      protocol: {data.synthetic_shots: null}
      figures:
        imagenet: {1: {accuracy: 56.23}, 2: {accuracy: 57.70}, 4: {accuracy: 59.60}, 8: {accuracy: 63.67}, 16: {accuracy: 67.23}}
    - name: Ens-LP†
      run: {method: ens_lp_zero_shot, encoders: [clip_rn50, dino_rn50, moco_v3], synthetic: false}
      figures:
        imagenet:
          1: {accuracy: 61.77}
          2: {accuracy: 64.10}
          4: {accuracy: 65.89}
          8: {accuracy: 67.59}
          16:
            accuracy: 69.83
            ece_raw: 0.1858
            tace_raw: 0.0477
            ood/imagenet_v2/accuracy: 59.86
            ood/imagenet_sketch/accuracy: 34.66
            ood/imagenet_sketch/auroc_confidence: 0.8253
    - name: Ens-LP†, ViT-B/16
      run: {method: ens_lp_zero_shot, encoders: [clip_vit_b16, dino_rn50, moco_v3], synthetic: false}
      figures:
        imagenet: {1: {accuracy: 69.81}, 2: {accuracy: 71.11}, 4: {accuracy: 71.45}, 8: {accuracy: 73.05}, 16: {accuracy: 74.20}}
    - name: Ens-LP†, synthetic images
      run: {method: ens_lp_zero_shot, encoders: [clip_rn50, dino_rn50, moco_v3], synthetic: true}
      protocol: {data.synthetic_shots: null}
      figures:
        imagenet: {1: {accuracy: 66.62}, 2: {accuracy: 67.08}, 4: {accuracy: 67.20}, 8: {accuracy: 67.71}, 16: {accuracy: 69.22}}
    - name: Ens-CaFo
      run: {method: ens_cafo, encoders: [clip_rn50, dino_rn50, moco_v3], synthetic: false}
      figures:
        imagenet:
          1: {accuracy: 62.09}
          2: {accuracy: 63.67}
          4: {accuracy: 64.96}
          8: {accuracy: 66.57}
          16:
            accuracy: 68.78
            ece_raw: 0.0577
            tace_raw: 0.0545
            ood/imagenet_v2/accuracy: 59.62
            ood/imagenet_sketch/accuracy: 36.12
            ood/imagenet_sketch/auroc_confidence: 0.7546
    - name: Ens-CaFo, ViT-B/16
      run: {method: ens_cafo, encoders: [clip_vit_b16, dino_rn50, moco_v3], synthetic: false}
      figures:
        imagenet: {1: {accuracy: 70.00}, 2: {accuracy: 71.03}, 4: {accuracy: 71.79}, 8: {accuracy: 72.86}, 16: {accuracy: 74.49}}
    - name: Ens-CaFo, synthetic images
      run: {method: ens_cafo, encoders: [clip_rn50, dino_rn50, moco_v3], synthetic: true}
      protocol: {data.synthetic_shots: null}
      figures:
        imagenet: {1: {accuracy: 65.19}, 2: {accuracy: 66.02}, 4: {accuracy: 66.65}, 8: {accuracy: 67.45}, 16: {accuracy: 68.85}}
    - name: CoOp
      run: {method: coop, encoders: [clip_rn50], synthetic: false}
      figures:
        imagenet: {1: {accuracy: 57.15}, 2: {accuracy: 57.81}, 4: {accuracy: 59.99}, 8: {accuracy: 61.56}, 16: {accuracy: 62.95}}
    - name: CLIP-Adapter
      run: {method: clip_adapter, encoders: [clip_rn50], synthetic: false}
      figures:
        imagenet: {1: {accuracy: 61.20}, 2: {accuracy: 61.52}, 4: {accuracy: 61.84}, 8: {accuracy: 62.68}, 16: {accuracy: 63.59}}
    - name: Tip-Adapter-F
      run: {method: tip_adapter_f, encoders: [clip_rn50], synthetic: false}
      figures:
        imagenet: {1: {accuracy: 61.32}, 2: {accuracy: 61.69}, 4: {accuracy: 62.52}, 8: {accuracy: 64.00}, 16: {accuracy: 65.51}}

- paper: Zhang et al. (2022)
  # From exp.log in Tip-Adapter's repository: one draw of the shots, and for Tip-Adapter-F the best epoch on the test set.
  protocol: {data.templates: null, data.sentences: null}
  rows:
    - name: Zero-shot CLIP
      run: {method: zero_shot, encoders: [clip_rn50], synthetic: false}
      figures:
        eurosat: {1: {accuracy: 37.52}, 2: {accuracy: 37.52}, 4: {accuracy: 37.52}, 8: {accuracy: 37.52}, 16: {accuracy: 37.52}}
        flowers102: {1: {accuracy: 66.02}, 2: {accuracy: 66.02}, 4: {accuracy: 66.02}, 8: {accuracy: 66.02}, 16: {accuracy: 66.02}}
        caltech101: {1: {accuracy: 85.92}, 2: {accuracy: 85.92}, 4: {accuracy: 85.92}, 8: {accuracy: 85.92}, 16: {accuracy: 85.92}}
    - name: Tip-Adapter
      run: {method: tip_adapter, encoders: [clip_rn50], synthetic: false}
      figures:
        eurosat: {1: {accuracy: 54.38}, 2: {accuracy: 61.68}, 4: {accuracy: 65.32}, 8: {accuracy: 67.95}, 16: {accuracy: 70.54}}
        flowers102: {1: {accuracy: 73.12}, 2: {accuracy: 79.13}, 4: {accuracy: 83.80}, 8: {accuracy: 87.98}, 16: {accuracy: 89.89}}
        caltech101: {1: {accuracy: 87.18}, 2: {accuracy: 88.44}, 4: {accuracy: 89.39}, 8: {accuracy: 89.83}, 16: {accuracy: 90.18}}
    - name: Tip-Adapter-F
      run: {method: tip_adapter_f, encoders: [clip_rn50], synthetic: false}
      figures:
        eurosat: {1: {accuracy: 59.53}, 2: {accuracy: 66.15}, 4: {accuracy: 74.12}, 8: {accuracy: 77.93}, 16: {accuracy: 84.54}}
        flowers102: {1: {accuracy: 79.98}, 2: {accuracy: 82.30}, 4: {accuracy: 88.83}, 8: {accuracy: 91.51}, 16: {accuracy: 94.80}}
        caltech101: {1: {accuracy: 89.33}, 2: {accuracy: 89.74}, 4: {accuracy: 90.56}, 8: {accuracy: 91.44}, 16: {accuracy: 92.86}}
    - name: CLIP-Adapter
      run: {method: clip_adapter, encoders: [clip_rn50], synthetic: false}
      figures:
        eurosat: {1: {accuracy: 61.40}, 2: {accuracy: 63.90}, 4: {accuracy: 73.38}, 8: {accuracy: 77.93}, 16: {accuracy: 84.43}}
        flowers102: {1: {accuracy: 73.49}, 2: {accuracy: 81.61}, 4: {accuracy: 87.17}, 8: {accuracy: 91.72}, 16: {accuracy: 93.90}}
        caltech101: {1: {accuracy: 88.60}, 2: {accuracy: 89.37}, 4: {accuracy: 89.98}, 8: {accuracy: 91.40}, 16: {accuracy: 92.49}}

- paper: Zhu et al. (2023)
  # From APE_results.ipynb in APE's repository: one draw of the shots.
  protocol: {data.sentences: cupl}
  rows:
    - name: APE
      run: {method: ape, encoders: [clip_rn50], synthetic: false}
      figures:
        eurosat: {1: {accuracy: 59.79}, 4: {accuracy: 70.33}, 16: {accuracy: 78.16}}
        flowers102: {1: {accuracy: 79.62}, 4: {accuracy: 87.90}, 16: {accuracy: 91.96}}
        caltech101: {1: {accuracy: 90.47}, 4: {accuracy: 91.81}, 16: {accuracy: 92.49}}
    - name: APE-T
      run: {method: ape_t, encoders: [clip_rn50], synthetic: false}
      figures:
        eurosat: {1: {accuracy: 65.85}, 4: {accuracy: 74.72}, 16: {accuracy: 86.70}}
        flowers102: {1: {accuracy: 83.31}, 4: {accuracy: 92.08}, 16: {accuracy: 96.14}}
        caltech101: {1: {accuracy: 90.47}, 4: {accuracy: 91.67}, 16: {accuracy: 93.14}}

- paper: Wang et al. (2024)
  # From exp.log in GDA's repository: the mean of three draws.
  protocol: {data.templates: null, data.sentences: null, data.train_crops: 10}
  rows:
    - name: GDA with CLIP
      run: {method: gda_zero_shot, encoders: [clip_rn50], synthetic: false}
      figures:
        eurosat: {1: {accuracy: 58.30}, 4: {accuracy: 75.40}, 16: {accuracy: 86.12}}
        flowers102: {1: {accuracy: 72.11}, 4: {accuracy: 89.73}, 16: {accuracy: 95.72}}
        caltech101: {1: {accuracy: 87.28}, 4: {accuracy: 90.62}, 16: {accuracy: 92.55}}
