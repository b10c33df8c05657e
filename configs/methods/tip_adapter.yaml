# An overlay for any gp_*.yaml: zero-shot CLIP plus a cache of the shots.
method: tip_adapter
