# An overlay for any gp_*.yaml: Gaussian discriminant analysis on the same shots and encoders.
method: gda
