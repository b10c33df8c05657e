"""Writes what the last release of model format 3 (commit 566ce88) stored under two versions of transformers.

Run it under transformers 4.57.1 and then under 5.27.1, with the same FOLDER. The archive is never made again.

PYTHONPATH=CHECKOUT_OF_THE_RELEASE python tests/released/make_format_3_archive.py FOLDER
"""

import contextlib
import json
import os
import shutil
import signal
import sys
from pathlib import Path
from unittest.mock import patch

import tokenizers
import torch
import transformers

from fewshot_gp import ImageClassifier
from fewshot_gp.encoders.registry import load_encoder
from fewshot_gp.runs.checkpoints import Checkpoints
from fewshot_gp.train import main
from tests import fakes

ARCHIVE = Path(__file__).absolute().parent / "format-3"
NETWORKS = ["hf_clip:hub/siglip", "hf:hub/dinov2", "hf:hub/vit"]
EPISODIC = ["--config", "cdkt_folder.yaml", "--data.path", "photos", "--backbone", "hf:hub/dinov2"]
EPISODIC += ["--data.ways", "2", "--data.queries", "2", "--data.val_episodes", "6", "--data.test_episodes", "6"]
EPISODIC += ["--trainer.max_steps", "6", "--trainer.accelerator", "cpu", "--report", "false"]


def write_inputs():
    """The images have the networks' own size, so that the libraries' ways of resizing play no part."""
    for folder, numbers in {"photos": range(3), "new": [3]}.items():
        for label in range(6):
            for number in numbers:
                fakes.save(fakes.picture(label, number, side=12), Path(folder, "abcdef"[label], f"{number}.png"))

    torch.manual_seed(0)
    tower = {"hidden_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2, "initializer_range": 0.2}
    image = tower | {"image_size": 12, "patch_size": 4}
    mlp = {"intermediate_size": 8}
    text = tower | mlp | {"vocab_size": 12, "max_position_embeddings": 8}
    siglip = transformers.SiglipModel(transformers.SiglipConfig(text_config=text, vision_config=image | mlp))
    siglip.save_pretrained("hub/siglip")
    transformers.Dinov2Model(transformers.Dinov2Config(**image, mlp_ratio=1)).save_pretrained("hub/dinov2")
    transformers.ViTForImageClassification(transformers.ViTConfig(**image, **mlp)).save_pretrained("hub/vit")

    square = {"height": 12, "width": 12}
    transformers.SiglipImageProcessor(size=square).save_pretrained("hub/siglip")
    transformers.BitImageProcessor(size={"shortest_edge": 12}, crop_size=12).save_pretrained("hub/dinov2")
    transformers.ViTImageProcessor(size=square).save_pretrained("hub/vit")

    words = {word: number for number, word in enumerate(["<unk>", "<pad>", "<end>", *"abcdefg"])}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "<unk>"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    special = {"pad_token": "<pad>", "additional_special_tokens": ["<end>"]}
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, **special).save_pretrained("hub/siglip")


def write_runs(folder):
    real = Checkpoints.on_train_batch_end

    def stop_at_the_third_step(self, trainer, *args):
        if trainer.global_step == 3:
            self.request_stop(signal.SIGTERM)
        real(self, trainer, *args)

    command = [*EPISODIC, "--data.cache_dir", str(folder / "cache"), "--output_dir"]
    main([*command, "scratch"])
    shutil.copytree("scratch/model", folder / "episodic")
    metrics = json.loads(Path("scratch/metrics.json").read_text())
    shutil.rmtree("scratch")
    with patch.object(Checkpoints, "on_train_batch_end", stop_at_the_third_step), contextlib.suppress(SystemExit):
        main([*command, str(folder / "stopped")])
    return {"arguments": EPISODIC, "nll": metrics["nll"]}


def describe(name):
    """All that the release's hashes covered, apart from the weights' values."""
    encoder = load_encoder(name)
    return {
        "printed": repr(encoder.network),
        "settings": encoder.settings,
        "weights_digest": encoder.weights_digest,
        "fingerprint": encoder.fingerprint,
    }


def write_version(folder):
    model = ImageClassifier([*NETWORKS, "layers:hf:hub/dinov2"], cache_dir=folder / "cache").fit("photos")
    model.save(folder / "model")
    model.save(folder / "bundled", with_encoders=True)
    expected = {
        "answers": [[answer.label, answer.confidence] for answer in model.predict("new")],
        "episodic": write_runs(folder),
        "encoders": {name: describe(name) for name in NETWORKS},
    }
    (folder / "expected.json").write_text(json.dumps(expected))


if __name__ == "__main__":
    os.environ["FEWSHOT_GP_PRECISION"] = "float32"
    os.chdir(sys.argv[1])
    if not Path("hub").exists():
        write_inputs()
    write_version(Path(transformers.__version__))
    shutil.make_archive(str(ARCHIVE), "zip")
