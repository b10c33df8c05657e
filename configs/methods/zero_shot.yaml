# An overlay for any gp_*.yaml: CLIP's zero-shot classifier, with the same prompts.
method: zero_shot
