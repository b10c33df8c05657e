"""The names under which tables print methods and networks. One that is not listed keeps its name from the config."""

METHOD_NAMES = {
    "zero_shot": "Zero-shot CLIP",
    "linear_probe": "Linear probe",
    "gda": "GDA",
    "coop": "CoOp",
    "clip_adapter": "CLIP-Adapter",
    "tip_adapter": "Tip-Adapter",
    "tip_adapter_f": "Tip-Adapter-F",
    "gda_zero_shot": "GDA with CLIP",
    "proker": "ProKeR",
    "lp_pp": "LP++",
    "clap": "CLAP",
    "task_res": "TaskRes",
    "ape": "APE",
    "ape_t": "APE-T",
    "vt_clip": "VT-CLIP",
    "calip_fs": "CALIP-FS",
    "clip_lora": "CLIP-LoRA",
    "ens_lp": "Ens-LP",
    "ens_lp_zero_shot": "Ens-LP†",
    "ens_cafo": "Ens-CaFo",
    "feature_transfer": "Feature Transfer",
    "baseline_pp": "Baseline++",
    "matchingnet": "MatchingNet",
    "protonet": "ProtoNet",
    "relationnet": "RelationNet",
    "maml": "MAML",
    "bayesian_maml": "Bayesian MAML",
    "bayesian_maml_chaser": "Bayesian MAML (Chaser)",
    "abml": "ABML",
    "dkt": "DKT",
    "ls_gibbs": "LS (Gibbs)",
    "ove_pg": "OVE PG GP",
    "gp_ensemble": "GP ensemble",
    "gp_ensemble_transductive": "GP ensemble (transductive)",
    "cdkt": "CDKT",
    "patchcore": "PatchCore",
    "anomaly_dino": "AnomalyDINO",
    "gp_anomaly": "GP variance",
}

_NETWORK_NAMES = {
    "clip_rn50": "CLIP RN50",
    "layers:clip_rn50": "CLIP RN50's middle layers",
    "clip_vit_b16": "CLIP ViT-B/16",
    "clip_vit_b32": "CLIP ViT-B/32",
    "siglip_b16": "SigLIP B/16",
    "layers:hf:facebook/dinov2-small": "DINOv2-S's middle layers",
    "centre:hf:facebook/dinov2-small": "DINOv2-S's middle layers at the centre",
    "early:hf:facebook/dinov2-small": "DINOv2-S's early layers",
    "dino_rn50": "DINO RN50",
    "moco_v3": "MoCo v3",
    "hf:facebook/dinov2-small": "DINOv2-S",
    "conv4": "Conv4",
    "conv6": "Conv6",
    "resnet10": "ResNet-10",
}


def network_name(name: str) -> str:
    """Return the printable name of the encoder or backbone that a config calls `name`."""
    return _NETWORK_NAMES.get(name, name)
