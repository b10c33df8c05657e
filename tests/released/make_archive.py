"""Write the archive of what release 0.2.0 stored. An archive is never made again.

PYTHONPATH=CHECKOUT_OF_THE_RELEASE:tests/released python tests/released/make_archive.py
"""

import contextlib
import json
import os
import re
import runpy
import shutil
import signal
import tempfile
from pathlib import Path
from unittest.mock import patch

import numpy as np
import world

import fewshot_gp
from fewshot_gp import GPEnsembleClassifier, grid
from fewshot_gp.api.pile_images import PileOfImages
from fewshot_gp.labelling.results import RESULTS
from fewshot_gp.labelling.session import Change, Session
from fewshot_gp.labelling.store import LabelStore
from fewshot_gp.methods import METHODS, FrozenFeatureMethod
from fewshot_gp.methods.episodic import EpisodicMethod
from fewshot_gp.runs.checkpoints import Checkpoints

PACKAGE = Path(fewshot_gp.__file__).parent
SHORTER = {name: ["--model.epochs", "3"] for name in ("coop", "clip_adapter", "vt_clip", "calip_fs")}
SHORTER["clip_lora"] = ["--model.steps", "2"]
FAKES = runpy.run_path(str(PACKAGE.parent / "tests/fakes.py"))


def write_inputs():
    for folder, labels, numbers in [
        ("photos", 3, range(4)),
        ("new", 3, range(4, 6)),
        ("drawn", 3, [6]),
        ("single", 3, [0]),
        ("classes", 6, range(3)),
    ]:
        for label in range(labels):
            for number in numbers:
                image = FAKES["picture"](label, number, side=9, noise=90)
                FAKES["save"](image, Path(folder, "abcdef"[label], f"{number}.png"))
    np.savez_compressed("features.npz", **FAKES["feature_arrays"]())
    world.write_clip()


def write_models():
    on_clip = [*world.FROZEN, "--data.encoders", f"[{world.CLIP}, {world.PIXELS}]"]
    commands = {
        name: [*world.EPISODIC, "--backbone", world.PIXELS, "--method", name]
        if issubclass(method, EpisodicMethod)
        else [*on_clip, "--method", name, *SHORTER.get(name, [])]
        for name, method in METHODS.items()
        if issubclass(method, EpisodicMethod | FrozenFeatureMethod)
    }
    commands["gp_ensemble_one_shot"] = [*on_clip, "--data.path", "single"]
    commands["gp_ensemble_paper"] = [*on_clip, "--model.recipe", "paper"]
    commands["cdkt_on_pixels"] = world.ON_PIXELS
    for name, args in commands.items():
        world.train(args, f"scratch/{name}")
        shutil.copytree(f"scratch/{name}/model", f"models/{name}")
    arrays = np.load("features.npz")
    estimator = GPEnsembleClassifier(steps=5).fit(arrays["train_features_a"], arrays["train_labels"])
    estimator.save("estimator")
    return {
        "answers": {name: world.answers(f"models/{name}") for name in commands},
        "scores": {name: world.scores(f"models/{name}") for name in commands},
        "estimator": estimator.predict_proba(arrays["test_features_a"]).tolist(),
    }


def write_runs():
    shutil.rmtree("cache")
    for name, args in world.FINISHED.items():
        world.train(args, f"finished/{name}")
    real, unbroken = Checkpoints.on_train_batch_end, {}

    def stop_at_the_third_step(self, trainer, *args):
        if trainer.global_step == 3:
            self.request_stop(signal.SIGTERM)
        real(self, trainer, *args)

    for name, args in world.STOPPED.items():
        world.train(args, f"scratch/unbroken/{name}")
        unbroken[name] = json.loads(Path(f"scratch/unbroken/{name}/metrics.json").read_text())
        with patch.object(Checkpoints, "on_train_batch_end", stop_at_the_third_step), contextlib.suppress(SystemExit):
            world.train(args, f"stopped/{name}")
        assert not Path(f"stopped/{name}/metrics.json").exists()

    Path("grid.yaml").write_text("configs: [gp_features.yaml]\nshots: [2, 4]\nset: {data.path: features.npz}\n")
    grid.main(["grid.yaml", "--out", "grid", "--plan", *world.QUIET])
    grid.main([str(next(Path("grid/plans").iterdir())), "--task", "0"])
    return {"unbroken": unbroken}


def write_labelling_files():
    """Label six photos and skip one, as the page does, and save its model."""
    paths = sorted(Path("photos").glob("*/*.png"))
    images = PileOfImages(paths, encoders=[world.PIXELS], cache_dir="scratch", device="cpu")
    store = LabelStore(Path("photos-labels.csv"), images.paths, ["a", "b", "c"])
    with contextlib.closing(Session(images, store)) as session:
        session.label([Change(row, paths[row].parent.name, None) for row in (0, 1, 4, 5, 8, 9)])
        session.label([Change(2, None, None)], skip=True)
        RESULTS["model"](images, session.finished(), Path("photos-results"), Path("photos"))
    return {"page_answers": world.answers("photos-results/model")}


def write_examples():
    Path("examples").mkdir()
    for page in [PACKAGE.parent / "README.md", *PACKAGE.parent.glob("docs/*.md")]:
        if page.name in ("lightning.md", "tutorial-photos.md"):  # Their blocks run only together.
            continue
        for number, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)):
            Path(f"examples/{page.stem}_{number}.py").write_text(code)


if __name__ == "__main__":
    archive = world.ARCHIVES[fewshot_gp.__version__]
    assert not archive.exists()
    os.environ["FEWSHOT_GP_PRECISION"] = "float32"
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder), world.own_parts():
        write_inputs()
        write_examples()
        Path("expected.json").write_text(json.dumps(write_models() | write_runs() | write_labelling_files()))
        for name in ("scratch", "clip"):
            shutil.rmtree(name)
        shutil.make_archive(str(archive.with_suffix("")), "zip")
