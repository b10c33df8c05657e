# An overlay for any gp_*.yaml: zero-shot CLIP plus one trained cache an encoder.
method: ens_cafo
