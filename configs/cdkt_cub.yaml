# CDKT on CUB-200-2011, 5-way 1-shot: 600 epochs of 100 episodes, then 5 batches of 600 test episodes.
method: cdkt
backbone: conv4
data:
  dataset: cub
  ways: 5
  shots: 1
  queries: 16
  test_episodes: 3000
trainer:
  max_epochs: 600
