# CDKT on your own classes: --data.path is class folders, or a CSV file of path and label. They are split by class.
method: cdkt
backbone: conv4
data:
  dataset: folder
  ways: 5
  shots: 1
  queries: 4
  test_episodes: 600
trainer:
  max_epochs: 30
