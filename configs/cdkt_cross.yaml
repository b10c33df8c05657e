# CDKT from mini-ImageNet to CUB, 5-way 1-shot: 800 epochs of 100 episodes on all 100 mini-ImageNet classes,
# validated on CUB's validation classes, then 5 batches of 600 episodes of its test classes.
method: cdkt
backbone: conv4
data:
  dataset: cross
  ways: 5
  shots: 1
  queries: 16
  test_episodes: 3000
trainer:
  max_epochs: 800
