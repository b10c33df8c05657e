# Find defects from good images alone. Set --data.path to a folder of good images, or to one in MVTec AD's layout.
method: gp_anomaly
data:
  encoders: [hf:facebook/dinov2-small]
