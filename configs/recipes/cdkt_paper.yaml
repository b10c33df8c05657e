# An overlay for any cdkt_*.yaml: the paper's recipe, with its augmentation.
method: cdkt
model:
  recipe: paper
