"""The default encoders, their presets and the default prompt. Commands that must not import torch read them too."""

_DINO = tuple(f"{tap}hf:facebook/dinov2-small" for tap in ("", "layers:", "centre:", "early:"))
DEFAULT_ENCODERS = ("clip_vit_b16", *_DINO)
PRESETS = {"fast": ("clip_vit_b32", *_DINO), "best": ("siglip_b16", "clip_vit_b16", *_DINO)}
PATCH_ENCODER = _DINO[0]
PHOTO = "a photo of a {}."
