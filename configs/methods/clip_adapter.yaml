# An overlay for any gp_*.yaml: a small trained network on CLIP's image features.
method: clip_adapter
