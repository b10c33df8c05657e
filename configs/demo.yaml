# The GP ensemble on scikit-learn's handwritten digits. Only the 45 MB encoder is downloaded.
method: gp_ensemble
data:
  dataset: digits
  shots: 16
  encoders: [timm:resnet18.a1_in1k]
