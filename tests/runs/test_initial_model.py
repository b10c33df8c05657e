import shutil
from pathlib import Path

import pytest
from pytorch_lightning import Trainer
from torch.testing import assert_close

from fewshot_gp import CDKT as CDKTModule
from fewshot_gp import EpisodicDataModule
from fewshot_gp.saved import SavedModel
from tests.commands import CDKT, ensemble, metrics, snapshot

FROM_A = ["--model.initial_model", "a/model", "--output_dir", "b"]


def filters(run):
    return dict(SavedModel.load(f"{run}/model").predictor.backbone.named_parameters())


@pytest.mark.parametrize("method", ["baseline_pp", "protonet", "maml"])
def test_training_starts_from_the_network_of_any_method(method, train):
    train(*CDKT, "--config", f"methods/{method}.yaml", "--seed", 1, "--output_dir", "a")
    before = snapshot("a")
    printed = train(*CDKT, *FROM_A, "--model.lr", 1e-9)
    assert_close(filters("b"), filters("a"), rtol=0, atol=1e-6)
    assert "not few-shot" not in printed.err
    assert snapshot("a") == before


def test_what_was_trained_needs_its_initial_model_no_more(train):
    train(*CDKT, "--output_dir", "a")
    train(*CDKT, *FROM_A)
    shutil.rmtree("a")
    train("--config", "b/config.yaml", "--from_model", "b/model", "--output_dir", "c")
    assert metrics("c") == metrics("b")
    restored = CDKTModule.load_from_checkpoint("b/checkpoints/last.ckpt")
    assert_close(dict(restored.tested.backbone.named_parameters()), filters("b"))


def test_a_trainer_of_one_s_own_starts_from_it_with_smaller_steps(train, data_root):
    train(*CDKT, "--output_dir", "a")
    model = CDKTModule(initial_model="a")
    data = EpisodicDataModule("cub", root=str(data_root), queries=2, val_episodes=2, image_size=16)
    Trainer(max_steps=1, logger=False, enable_checkpointing=False).fit(model, datamodule=data)
    assert_close(dict(model.predictor.backbone.named_parameters()), filters("a"), rtol=0, atol=1.1e-4)


def test_a_run_knows_its_initial_model_by_content(train, refused):
    train(*CDKT, "--output_dir", "a")
    train(*CDKT, *FROM_A)
    shutil.copytree("a/model", "moved")
    assert "already finished" in train(*CDKT, *FROM_A, "--model.initial_model", "moved").out
    train(*CDKT, "--output_dir", "a", "--seed", 1, "--overwrite", "true")
    assert "model.initial_model" in refused(*CDKT, *FROM_A)


def test_an_initial_model_that_saw_the_test_classes_is_pointed_out(train):
    train(*CDKT, "--config", "cdkt_cross.yaml", "--data.queries", 3, "--data.test_episodes", 5, "--output_dir", "a")
    assert "not few-shot" in train(*CDKT, "--data.dataset", "mini_imagenet", *FROM_A).err
    assert "not few-shot" in train(*CDKT, "--data.dataset", "mini_imagenet", "--from_model", "b/model").err


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (["--model.initial_model", "a/modle"], "is not a saved model"),
        (["--backbone", "conv6"], "Give --backbone conv4"),
        (["--data.dataset", "omniglot"], "does not fit this run's images"),
        (["--backbone", "clip_rn50"], "is a frozen encoder"),
        (["--output_dir", "a", "--overwrite", "true"], "its initial model"),
    ],
)
def test_an_initial_model_that_cannot_be_used_is_refused(keys, message, train, refused):
    train(*CDKT, "--output_dir", "a")
    before = snapshot("a")
    assert message in refused(*CDKT, *FROM_A, *keys)
    assert snapshot("a") == before
    assert not Path("b").exists()


def test_a_model_without_a_backbone_is_refused(train, refused, clip_name):
    train(*ensemble(clip_name), "--output_dir", "a")
    assert "trained with a backbone" in refused(*CDKT, *FROM_A)
