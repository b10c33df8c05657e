# An overlay for any gp_*.yaml: prompt vectors, trained through CLIP's frozen text tower.
method: coop
