"""The default detector: the posterior variance of GPs on an image's patches and on the whole image.

An image's score is a weighted sum over three levels. At each, it is the mean score of the image's few strangest
patches. In shapes, B counts images, P an image's patches and D features.
"""

import functools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch.nn.functional import avg_pool2d, interpolate, max_pool2d
from typing_extensions import override

from fewshot_gp._util.seeding import generator
from fewshot_gp.encoders.patches import Look, Tokens
from fewshot_gp.gp.kernels import unit
from fewshot_gp.models.anomaly.detector import Detector, Scored, joined
from fewshot_gp.models.anomaly.p_values import GoodScores
from fewshot_gp.models.anomaly.patch_gp import PatchGP, choose_inducing


class Level(NamedTuple):
    """One of the terms of an image's score.

    Attributes:
        weight: Its weight in the sum.
        inducing: The most good patches that its GP is conditioned on.
        strangest: The number of an image's patches whose scores are averaged.
        kept: The number of a held-out image's strangest patches that are kept, to score it again after `add`.
        context: The weight in a patch's features of the mean over its 3 × 3 neighbourhood.
    """

    weight: float
    inducing: int
    strangest: int
    kept: int
    context: float


LEVELS = (
    Level(weight=1.0, inducing=1536, strangest=5, kept=128, context=0.7),  # Patches at the full resolution.
    Level(weight=0.7, inducing=1024, strangest=3, kept=32, context=0.5),  # Patches at the encoder's usual size.
    Level(weight=0.1, inducing=256, strangest=1, kept=1, context=0.0),  # The whole image, as one patch.
)
MOST_HELD_OUT = 200
"""P-values come from the good images that were learnt last, up to this many."""

_DEPTHS = (1 / 2, 3 / 4)
_NO_GOOD_IMAGE = -1  # The owner of an inducing patch from the sound part of a bad image.
_SAME_PATCH = 0.99999
_LIFT = 0.6
_SOUND_SHARE = 0.8


def embed(tokens: Sequence[Tokens]) -> list[Tensor]:
    """Return the unit features of B images at each level, [B, h, w, D], given the `tokens` of both looks."""
    grids = []
    for look, level in zip(tokens, LEVELS, strict=False):
        patches = unit(look.patches).sum(1).permute(0, 3, 1, 2)
        around = avg_pool2d(patches, 3, 1, 1, count_include_pad=False)
        grids.append(unit((patches + level.context * (around - patches)).permute(0, 2, 3, 1)))
    whole = tokens[-1].output
    assert whole is not None
    return [*grids, unit(whole)[:, None, None]]


def _top(patch_scores: Tensor, count: int) -> torch.return_types.topk:
    return patch_scores.topk(min(count, patch_scores.shape[-1]))


def _image_score(patch_scores: Sequence[Tensor]) -> Tensor:
    """Return images' scores [...], given their patches' scores [..., P] at each level."""
    pairs = zip(LEVELS, patch_scores, strict=True)
    return torch.stack([level.weight * _top(x, level.strangest).values.mean(-1) for level, x in pairs]).sum(0)


def _as_stored(rows: Tensor) -> Tensor:
    """Round features as a saved model keeps them, so that it answers the same once it is loaded."""
    return rows.half()


@dataclass(eq=False, repr=False)
class GPDetector(Detector):
    """Finds defects by the posterior variance of a GP at each of the `LEVELS`. Each list has a tensor for each level.

    Attributes:
        inducing: The good patches that the GP is conditioned on, [M, D].
        owners: The number of the good image that each of those comes from, [M].
        kept: The strangest patches of the last R good images, [R, kept, D].
        views: The strangest patches of V altered copies of one good image, [V, kept, D].
        defects: The strangest patches of the bad images, [K, D].
        lifts: The value that the GP is given for each of those, as a multiple of its variance, [K].
    """

    inducing: list[Tensor] = field(default_factory=list)
    owners: list[Tensor] = field(default_factory=list)
    kept: list[Tensor] = field(default_factory=list)
    views: list[Tensor] = field(default_factory=list)
    defects: list[Tensor] = field(default_factory=list)
    lifts: list[Tensor] = field(default_factory=list)

    kind = method = "gp_anomaly"

    @functools.cached_property
    def gps(self) -> list[PatchGP]:
        """The GP of each level."""
        parts = zip(self.inducing, self.defects, self.lifts, strict=True)
        return [PatchGP(unit(inducing.float()), unit(defects.float()), lifts) for inducing, defects, lifts in parts]

    @override
    def looks(self, usual_side: int) -> list[Look]:
        return [Look(self._scale(usual_side), _DEPTHS), Look(1.0, _DEPTHS, with_output=True)]

    @override
    def score(self, tokens: Sequence[Tokens]) -> Scored:
        maps = [
            torch.stack([gp.scores(image.flatten(0, 1)) for image in grids]).view(grids.shape[:3])
            for gp, grids in zip(self.gps, embed(tokens), strict=True)
        ]
        fine, coarse, _ = maps
        enlarged = interpolate(coarse[:, None], fine.shape[1:], mode="bilinear")[:, 0]
        patch_scores = LEVELS[0].weight * fine + LEVELS[1].weight * enlarged
        return Scored(_image_score([x.flatten(1) for x in maps]), patch_scores)

    @override
    def with_good(self, tokens: Sequence[Tokens], groups: Sequence[str | None]) -> Self:
        grids = embed(tokens)
        patches = [x.flatten(1, 2) for x in grids]
        numbers = torch.arange(len(self.groups), len(groups), device=grids[0].device)
        owners = [numbers.repeat_interleave(x.shape[1]) for x in patches]
        detector = self._with_groups(grids[0], groups).with_candidates([x.flatten(0, 1) for x in patches], owners)
        strangest, scores = detector.strangest_patches(patches, numbers.tolist())
        kept = list(map(torch.stack, strangest))
        if self.kept:
            kept = [joined(old, new)[-MOST_HELD_OUT:] for old, new in zip(self.kept, kept, strict=True)]
        return replace(detector, kept=kept, held_out_scores=joined(self.held_out_scores, scores))

    def with_bad(self, tokens: Sequence[Tokens]) -> Self:
        """Return the detector with B more bad images, given their `tokens`. It must have good images already.

        Each one's strangest patches are taken to be its defect. Those far from any strange patch are learnt as good.
        """
        usual = math.exp(self.good_scores().log_normal()[1]) / sum(level.weight for level in LEVELS)
        defects, lifts, sound = [], [], []
        for level, gp, grids in zip(LEVELS, self.gps, embed(tokens), strict=True):
            patches = grids.flatten(1, 2)
            variances = torch.stack([gp.variance(image) for image in patches])
            found = patches.take_along_dim(_top(variances, level.strangest).indices[..., None], 1).flatten(0, 1)
            defects.append(_as_stored(found))
            lifts.append(torch.full_like(found[:, 0], _LIFT))
            around = max_pool2d(variances.view(grids.shape[:3]), 3, 1, 1).flatten(1)
            limit = around.quantile(_SOUND_SHARE, 1, keepdim=True).clamp_max(usual)
            sound.append(patches[around < limit])
        detector = replace(
            self, defects=list(map(joined, self.defects, defects)), lifts=list(map(joined, self.lifts, lifts))
        )
        owners = [torch.full((len(rows),), _NO_GOOD_IMAGE, device=rows.device) for rows in sound]
        return detector.with_candidates(sound, owners)

    @override
    def calibrated(self, views: Sequence[Tokens] | None) -> Self:
        patches = self.views if views is None else [x.flatten(1, 2) for x in embed(views)]
        kept_views, view_scores = self.strangest_patches(patches, [None] * len(patches[0]))
        first = len(self.groups) - len(self.kept[0])
        images = range(first, len(self.groups))
        known = [[self._known_patches(level, image) for image in images] for level in range(len(LEVELS))]
        _, scores = self.strangest_patches(known, images)
        held_out_scores = joined(self.held_out_scores[:first], scores)
        return replace(
            self, views=list(map(torch.stack, kept_views)), view_scores=view_scores, held_out_scores=held_out_scores
        )

    @override
    def good_scores(self) -> GoodScores:
        return self._good_scores_of(slice(-MOST_HELD_OUT, None))

    def _known_patches(self, level: int, image: int) -> Tensor:
        """Return the patches that it still has of one good image: those that were kept, and its inducing patches."""
        kept = self.kept[level][image - len(self.groups)]
        inducing = self.inducing[level][self.owners[level] == image]
        is_kept_too = (unit(inducing.float()) @ unit(kept.float()).mT > _SAME_PATCH).any(1)
        return torch.cat([kept, inducing[~is_kept_too]])

    def with_candidates(self, rows: Sequence[Tensor], owners: Sequence[Tensor]) -> Self:
        """Choose each level's inducing patches again, among those that it has and the new `rows` of these `owners`."""
        no_rows = [_as_stored(x[:0]) for x in rows]
        pools = list(map(joined, self.inducing or no_rows, map(_as_stored, rows)))
        all_owners = list(map(joined, self.owners or [x[:0] for x in owners], owners))
        random = generator(self.seed, "inducing patches", len(self.groups))
        chosen = [
            choose_inducing(unit(x.float()), level.inducing, random) for x, level in zip(pools, LEVELS, strict=True)
        ]
        return replace(
            self,
            inducing=[x[positions] for x, positions in zip(pools, chosen, strict=True)],
            owners=[x[positions] for x, positions in zip(all_owners, chosen, strict=True)],
            defects=self.defects or no_rows,
            lifts=self.lifts or [x.new_zeros(0) for x in rows],
        )

    def strangest_patches(
        self, patches: Sequence[Iterable[Tensor]], images: Sequence[int | None]
    ) -> tuple[list[list[Tensor]], Tensor]:
        """Score images without their groups.

        Args:
            patches: At each level, the patches [P, D] of each of B images.
            images: The number of each one among the good images, or None to hold nothing out.

        Returns:
            At each level, each image's strangest patches [kept, D], and their scores [B].
        """
        kept, patch_scores = [], []
        for level, gp, owners, rows in zip(LEVELS, self.gps, self.owners, patches, strict=True):
            owner_groups = self.groups[owners].masked_fill(owners == _NO_GOOD_IMAGE, -1)
            strangest, scores = [], []
            for own, image in zip(rows, images, strict=True):
                without = None if image is None else owner_groups == self.groups[image]
                top = _top(gp.scores(unit(own.float()), without), level.kept)
                strangest.append(_as_stored(own[top.indices]))
                scores.append(top.values[: level.strangest])
            kept.append(strangest)
            patch_scores.append(torch.stack(scores))
        return kept, _image_score(patch_scores)
