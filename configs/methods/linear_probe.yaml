# An overlay for any gp_*.yaml: a linear probe on the same shots and encoders.
method: linear_probe
