# An overlay for a data set's gp_*.yaml: the paper's recipe, with its sentences as prompts.
method: gp_ensemble
model:
  recipe: paper
data:
  sentences: paper
