"""Patch tokens lie where their pixels do, at any size and in tiles."""

import pytest
import torch
from PIL import Image
from torch.testing import assert_close

from fewshot_gp.encoders.patches import Look, PatchReader
from fewshot_gp.encoders.registry import load_encoder
from fewshot_gp.errors import FewShotError
from tests import fakes
from tests.encoders.tiny import write_timm


def read(name, image, look):
    reader = PatchReader(name, load_encoder(name), [look], image.width / image.height)
    with torch.no_grad():
        return reader.read([pixels[None] for pixels in reader.prepare(image)])[0]


def test_the_last_block_is_that_of_the_plain_network(dino):
    from transformers import AutoModel

    image = fakes.part(0, size=(28, 28))
    expected = AutoModel.from_pretrained(dino[3:])(load_encoder(dino).preprocess(image)[None])
    found = read(dino, image, Look(1, (1.0,), with_output=True))
    assert_close(found.patches.flatten(1, 3), expected.last_hidden_state[:, 1:], atol=1e-4, rtol=0)
    assert_close(found.output, expected.pooler_output, atol=1e-4, rtol=0)


@pytest.mark.parametrize("encoder", ["dino", "clip_name"])
@pytest.mark.parametrize(("size", "scale"), [((200, 200), 4), ((600, 150), 16), ((150, 300), 6)])
def test_a_stain_changes_the_patches_at_its_place(encoder, size, scale, request):
    name, look = request.getfixturevalue(encoder), Look(scale, (0.5,))
    plain, stained = (read(name, fakes.part(0, stain, size), look).patches[0, 0] for stain in (None, (0.8, 0.3)))
    change = (stained - plain).norm(dim=-1)
    row, column = divmod(int(change.argmax()), change.shape[1])
    assert fakes.stain_mask((0.8, 0.3), size)[
        int((row + 0.5) / change.shape[0] * size[1]), int((column + 0.5) / change.shape[1] * size[0])
    ]


def test_a_network_without_patches_is_refused_by_name():
    write_timm("resnet")
    with pytest.raises(FewShotError, match="timm:local-dir:resnet is not"):
        read("timm:local-dir:resnet", Image.new("RGB", (9, 9)), Look(1, (0.5,)))
