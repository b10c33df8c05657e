# The GP ensemble on EuroSAT, with CLIP's zero-shot classifier in the prior mean.
method: gp_ensemble
data:
  dataset: eurosat
  shots: 16
  encoders: [open_clip:RN50-quickgelu:openai, hf:facebook/dinov2-small]
