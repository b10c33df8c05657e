# An overlay for any gp_*.yaml: the average of one linear probe an encoder, and of zero-shot CLIP.
method: ens_lp_zero_shot
