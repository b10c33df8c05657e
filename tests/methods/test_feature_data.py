import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from fewshot_gp.data.adaptation.sets import ADAPTATION_SETS
from fewshot_gp.encoders.presets import DEFAULT_ENCODERS, PRESETS
from fewshot_gp.errors import FewShotError
from fewshot_gp.evaluation.boards import Outcome
from fewshot_gp.features.file import read_feature_file
from fewshot_gp.features.prompts import from_file, imagenet_templates
from fewshot_gp.methods.feature_data import FeatureDataModule
from fewshot_gp.records import Prediction
from tests import fakes
from tests.commands import ensemble, metrics


@pytest.fixture
def load(every_root, clip_name):
    def call(dataset="eurosat", **options):
        data = FeatureDataModule(
            dataset, **{"encoders": [clip_name], "shots": 2, "root": every_root, "download": False} | options
        )
        data.load()
        return data

    return call


def load_file(arrays, **options):
    np.savez("features.npz", **arrays)
    data = FeatureDataModule("features", "features.npz", **{"shots": None} | options)
    data.load()
    return data


@pytest.mark.parametrize("name", ["imagenet", "imagenet_v2", "imagenet_sketch", "imagenet_a", "imagenet_r"])
def test_imagenets_test_images_have_their_own_class_and_never_validate(name, every_root):
    splits = ADAPTATION_SETS[name].load(every_root, download=False)
    assert splits["train"].classes == list(fakes.COLOURS)
    assert not len(splits["val"])
    numbers = [int(path.parent.name.removeprefix("n")) for path in splits["test"].images]
    assert numbers == [(1, 2, 10, 11)[label] for label in splits["test"].targets]


def test_imagenet_a_is_scored_over_its_own_classes(load):
    (batch,) = load("imagenet_a").test_dataloader()
    assert batch.scored.tolist() == [1, 3]
    values = torch.tensor([[0.7, 0.1, 0.0, 0.2]]).double()
    outcome = Outcome(Prediction(values, values, values, values[:, 0], batch.items[:1]), torch.tensor([3]), values)
    among = outcome.among(batch.scored)
    assert_close(among.prediction.probabilities, torch.tensor([[1, 2]]).double() / 3)
    assert (among.labels.tolist(), among.zero_shot.argmax(-1).tolist()) == ([1], [1])


def test_imagenets_unsorted_validation_folder_is_explained(every_root, tmp_path):
    shutil.copytree(
        every_root / "imagenet", tmp_path / "imagenet", ignore=lambda folder, names: names * folder.endswith("val")
    )
    with pytest.raises(FewShotError, match="one folder a class"):
        ADAPTATION_SETS["imagenet"].load(tmp_path, download=False)


def test_aircraft_variants_keep_their_spaces_and_slashes(every_root):
    split = ADAPTATION_SETS["fgvc_aircraft"].load(every_root, download=False)["test"]
    assert split.classes == ["707-320", "Cessna 172", "F/A-18", "DC-3"]
    assert [int(path.stem[2]) for path in split.images] == split.targets


@pytest.mark.parametrize("number", [0, 19, 31], ids=["train", "val", "test"])
def test_an_absent_image_fails_before_any_encoder_is_loaded(number, load, own_root):
    (own_root / f"eurosat/2750/blue/{number}.jpg").unlink()
    with pytest.raises(FewShotError, match=rf"not there: .*blue/{number}\.jpg"):
        load(root=own_root, encoders=["timm:no_such_model"], shots=1)


def test_a_job_that_cannot_fit_fails_before_any_encoder_is_loaded(refused, monkeypatch):
    monkeypatch.setattr("fewshot_gp.models.memory.free_bytes", lambda device: 1000)
    assert "64 rows of 4 classes needs about" in refused(
        "-c", "gp_eurosat.yaml", "--data.encoders", "[timm:no_such_model]"
    )


def test_validation_is_subsampled_and_encoded_only_for_methods_that_use_it(load, train, clip_name, caplog):
    assert load(max_val_images=4).validation.labels.tolist() == [0, 1, 2, 3]
    assert "4 of the 8 validation images" in caplog.text
    assert "encoded 112 images" in train(*ensemble(clip_name), "--data.cache_dir", "a").err
    assert "encoded 8 images" in train(*ensemble(clip_name), "--data.cache_dir", "a", "--model.recipe", "paper").err


def test_sentences_and_templates_decide_the_prior(load):
    names = list(fakes.COLOURS)
    Path("shifted.json").write_text(
        json.dumps({c: [f"a centered satellite photo of {names[i - 1]}."] for i, c in enumerate(names)})
    )
    usual = load().training_set.zero_shot.embeddings
    assert_close(load(sentences="shifted.json").training_set.zero_shot.embeddings, usual.roll(1, 0))
    assert_close(
        load(sentences="paper").training_set.zero_shot.embeddings,
        load(templates=["a centered satellite photo of {}.", "{}"]).training_set.zero_shot.embeddings,
    )
    assert_close(
        load(sentences="cupl").training_set.zero_shot.embeddings,
        load(templates=["a centered satellite photo of {}.", "{} land"]).training_set.zero_shot.embeddings,
    )
    assert len(set(imagenet_templates())) == 80


def test_sentences_are_matched_by_name_with_spaces_for_underscores(tmp_path):
    (tmp_path / "s.json").write_text(json.dumps({"Apply Eye Makeup": ["a"], "Archery": "not a list"}))
    assert from_file(tmp_path / "s.json", ["Apply_Eye_Makeup"]) == [["a"]]
    with pytest.raises(FewShotError, match="no list of sentences for Archery, Biking"):
        from_file(tmp_path / "s.json", ["Archery", "Biking"])


def test_the_papers_recipe_says_when_its_prompts_are_not_the_papers(train, clip_name, every_root):
    args = [*ensemble(clip_name), "--data.root", every_root]
    assert "not the paper's sentences" in train(*args, "--model.recipe", "paper").err
    assert "not the paper's sentences" not in train(*args, "--config", "recipes/gp_paper.yaml").err


@pytest.mark.parametrize(
    ("dataset", "folders"), [("eurosat", list(fakes.COLOURS)), ("imagenet", [f"n{n:08d}" for n in (1, 2, 10, 11)])]
)
def test_synthetic_images_join_their_class(dataset, folders, load):
    for folder, colour in zip(folders, fakes.COLOURS, strict=True):
        for number in range(8):
            fakes.save(fakes.swatch(colour, 500 + number), Path("made") / folder.capitalize() / f"{number}.png")
    train = load(dataset, synthetic_path="made").train
    assert train.synthetic.tolist() == [False] * 8 + [True] * 32
    assert (train.features.prior.argmax(-1) == train.labels).float().mean() > 0.7
    with pytest.raises(FewShotError, match="9 a class, but red has 8"):
        load(dataset, synthetic_path="made", synthetic_shots=9)
    shutil.rmtree(Path("made") / folders[2].capitalize())
    with pytest.raises(FewShotError, match=r"no folder of their own for the classes .*blue"):
        load(dataset, synthetic_path="made")


def test_crops_change_the_training_rows_alone(load):
    plain, cropped = load(), load(train_crops=2)
    assert not torch.equal(plain.train.features.encoded[0], cropped.train.features.encoded[0])
    assert torch.equal(plain.test.features.encoded[0], cropped.test.features.encoded[0])


def test_a_feature_file_gives_all_rows_or_some_shots_of_some_encoders():
    arrays = fakes.feature_arrays(validation=True)
    whole, part = load_file(arrays), load_file(arrays, shots=2, encoders=["b"])
    assert (len(whole.train.labels), len(whole.validation.labels), len(whole.train.features.encoded)) == (18, 15, 2)
    assert [x.shape for x in part.train.features.encoded] == [(6, 40)]


@pytest.mark.parametrize("names", [DEFAULT_ENCODERS, PRESETS["fast"]])
def test_a_feature_file_of_the_usual_encoders_has_clip_first(names):
    arrays = {key: x for key, x in fakes.feature_arrays().items() if "_features_" not in key}
    for stage in ("train", "test"):
        arrays |= {f"{stage}_features_{name}": np.ones((len(arrays[f"{stage}_labels"]), 3)) for name in sorted(names)}
    np.savez("features.npz", **arrays)
    assert read_feature_file(Path("features.npz"), None)[2] == list(names)


def test_a_feature_files_labels_may_be_names():
    arrays = fakes.feature_arrays()
    named = arrays | {key: arrays["classes"][arrays[key]] for key in ("train_labels", "test_labels")}
    assert torch.equal(load_file(named).test.labels, load_file(arrays).test.labels)


def nan_in_row_5(x):
    x[5, 0] = np.nan
    return x


@pytest.mark.parametrize(
    ("key", "change", "message"),
    [
        ("test_features_b", None, "test_features_b are missing"),
        ("test_prior", None, "test_prior are missing"),
        ("classes", lambda x: x[:1], "at least two"),
        ("classes", lambda x: x.astype(object), "not Python objects"),
        ("train_labels", lambda x: x + 1, "train_labels has 3 in row 12"),
        ("train_labels", lambda x: x.clip(0, 1), "007 has 0"),
        ("test_features_a", nan_in_row_5, "test_features_a has NaN or infinity in row 5"),
        ("test_features_a", lambda x: x[:, :5], "test_features_a has 5 columns, but had 12"),
        ("train_features_b", lambda x: x[1:], "train_features_b has 17 rows"),
        ("train_prior", lambda x: x.T, "train_prior must have one row for each image"),
    ],
)
def test_a_bad_feature_file_is_explained(key, change, message):
    arrays = fakes.feature_arrays()
    value = arrays.pop(key)
    with pytest.raises(FewShotError, match=message):
        load_file(arrays if change is None else arrays | {key: change(value)})


def test_a_run_that_ends_below_its_prior_says_so(train):
    arrays = fakes.feature_arrays()
    np.savez("features.npz", **arrays | {"train_labels": (arrays["train_labels"] + 1) % 3})
    assert (
        "ended below its prior"
        in train("-c", "gp_features.yaml", "--data.path", "features.npz", "--output_dir", "a").err
    )
    assert metrics("a")["accuracy"] < metrics("a")["zero_shot_accuracy"]
