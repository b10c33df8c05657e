import subprocess
import sys

import pytest
import torch

from fewshot_gp import ImageClassifier
from fewshot_gp.encoders.quick import quick_towers
from fewshot_gp.encoders.registry import PRESETS, load_encoders
from fewshot_gp.records import EncoderRecord
from tests import fakes
from tests.commands import table
from tests.hub import require_hub

pytestmark = [pytest.mark.hub, pytest.mark.slow]

NAMES = list(PRESETS["fast"])
PREDICT = """
import sys
from fewshot_gp.predict import main

main(["model", "photos/red/0.png", "--out", "a.csv"])
assert not {"transformers", "torchvision", "open_clip", "torch._dynamo", "sklearn"} & sys.modules.keys()
"""


@pytest.fixture(autouse=True)
def weights():
    require_hub("facebook/dinov2-small")
    require_hub("timm/vit_base_patch32_clip_224.openai", "open_clip_model.safetensors")


def test_they_give_their_libraries_features_and_only_for_the_very_weights():
    encoders = load_encoders(NAMES, None, True, "", False)
    records = [EncoderRecord(name, x.weights_digest) for name, x in zip(NAMES, encoders, strict=True)]
    for size in [(301, 230), (50, 77)]:
        image = fakes.picture(0, 0).resize(size)
        for pair in zip(encoders, quick_towers(records, {}), strict=True):
            assert torch.cosine_similarity(*(x.image_features(x.preprocess(image)[None]) for x in pair)) > 0.9999
    assert quick_towers([EncoderRecord(NAMES[1], records[0].weights_sha256)], {}) is None
    assert quick_towers([*records, EncoderRecord("clip_rn50", "0")], {}) is None


@pytest.mark.parametrize(
    "digest",
    [
        "0e5964f8dad369ae4c91dcc99e5c150119acfd1beebb79f222a70a3333326916",  # Made under transformers 4.57.1.
        "6b661577afb32768ccbbdfd0b0d774a386afa0c4d1520472e170873992115b47",  # Made under 5.27.1.
    ],
)
def test_either_former_hash_of_dinov2_is_accepted(digest):
    record = EncoderRecord(NAMES[1], digest)
    assert record.accepts(load_encoders([record.name])[0].record(record.name))
    assert quick_towers([record], {}) is not None


def test_one_image_is_answered_alike_without_importing_them():
    model = ImageClassifier(NAMES, precision="float32", batch_size=4).fit(fakes.make_swatches("photos", 2))
    model.save("model")
    subprocess.run([sys.executable, "-c", PREDICT], check=True)
    (expected,), (found,) = model.predict("photos/red/0.png"), table("a.csv")
    assert (found["label"], float(found["confidence"])) == (
        expected.label,
        pytest.approx(expected.confidence, abs=0.003),
    )
