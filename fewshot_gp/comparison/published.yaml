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
      protocol: {training_episodes: 80000}
      figures:
        cub: {1: {accuracy: 59.49}, 5: {accuracy: 76.95, ece: 0.018, mce: 0.223}}
        mini_imagenet: {1: {accuracy: 44.97}, 5: {accuracy: 60.87, ece: 0.025, mce: 0.140}}
        cross: {1: {accuracy: 39.18}, 5: {accuracy: 56.18, ece: 0.010, mce: 0.029}}
    - name: CDKT, PL, τ = 1
      run: {method: cdkt, objective: pl, tempered: false}
      protocol: {training_episodes: 80000}
      figures:
        cub: {1: {accuracy: 52.91}, 5: {accuracy: 73.34}}
        mini_imagenet: {1: {accuracy: 40.29}, 5: {accuracy: 60.23}}
        cross: {1: {accuracy: 37.62}, 5: {accuracy: 54.32}}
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
