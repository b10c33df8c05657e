# CDKT on Omniglot at 28 px, 5-way 1-shot. A class has 20 images, so 15 queries leave room for 5 shots.
method: cdkt
backbone: conv4
data:
  dataset: omniglot
  ways: 5
  shots: 1
  queries: 15
  test_episodes: 3000
trainer:
  max_epochs: 100
