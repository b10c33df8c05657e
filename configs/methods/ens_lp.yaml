# An overlay for any gp_*.yaml: the average of one linear probe an encoder.
method: ens_lp
