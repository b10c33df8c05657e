from pathlib import Path

import numpy as np
import pytest

from fewshot_gp import Pile
from fewshot_gp.embed import main
from fewshot_gp.saved import SavedModel
from tests import fakes
from tests.commands import metrics


@pytest.mark.parametrize("tested", [False, True])
def test_a_fit_on_the_file_is_the_fit_on_the_images(tested, train, clip_name):
    names, photos, new = (
        [clip_name, f"layers:{clip_name}"],
        fakes.make_swatches("a", 3),
        fakes.make_swatches("b", 4, 20),
    )
    main([str(photos), "--out", "f.npz", "--encoders", *names, *["--test_path", str(new)] * tested])
    train("-c", "gp_features.yaml", "--data.path", "f.npz", "--output_dir", "file")
    keys = ["--data.path", photos, "--data.encoders", names, *["--data.test_path", new] * tested]
    train("-c", "gp_folder.yaml", *keys, "--output_dir", "images")
    for key in ("accuracy", "nll", "zero_shot_accuracy"):
        assert metrics("file")[key] == pytest.approx(metrics("images")[key], abs=0.003)
    assert ("cross_validation_folds" in metrics("file")) != tested


def test_a_label_file_s_groups_reach_the_model(train, clip_name):
    rows = [f"{path},{path.parent.name},{int(path.stem) // 2}" for path in fakes.make_swatches("a", 4).glob("*/*")]
    Path("labels.csv").write_text("\n".join(["path,label,group", *rows]))
    main(["labels.csv", "--out", "f.npz", "--encoders", clip_name])
    train("-c", "gp_features.yaml", "--data.path", "f.npz", "--output_dir", "run")
    assert len(SavedModel.load("run").predictor.train.groups.unique()) == 2


def test_images_without_labels_give_rows_for_a_pile(clip_name, capsys):
    photos = fakes.make_swatches("a", 3)
    Path("a/broken.png").touch()
    main([str(photos), "--out", "f.npz", "--encoders", clip_name, "--classes", ",".join(fakes.COLOURS)])
    assert "broken.png" in capsys.readouterr().err
    found = np.load("f.npz")
    labels = Pile(found[f"features_{clip_name}"], found["prior"], found["classes"]).predict()
    assert np.mean([label in path for label, path in zip(labels, found["paths"], strict=True)]) > 0.7
    main(["a/red/0.png", "--out", "one.npz", "--encoders", clip_name])
    assert np.load("one.npz")[f"features_{clip_name}"].shape == (1, 16)


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["absent", "--out", "f.npz"], "no file or folder absent"),
        (["a", "--out", "f.npy"], "ends in .npz"),
        (["a/red", "--out", "f.npz", "--test_path", "a"], "goes with labelled images"),
    ],
)
def test_bad_arguments_name_their_cause(args, message, capsys):
    fakes.make_swatches("a", 1)
    with pytest.raises(SystemExit):
        main(args)
    assert message in capsys.readouterr().err
