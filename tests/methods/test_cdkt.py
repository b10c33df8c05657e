import itertools

import pytest
import torch
from pytorch_lightning import Trainer
from torch.testing import assert_close

from fewshot_gp.data.episodic.samplers import EpisodeShape
from fewshot_gp.encoders.backbones import FeatureFormat
from fewshot_gp.errors import FewShotError
from fewshot_gp.gp.deep_kernels import BASE_KERNELS
from fewshot_gp.images.reading import ImageFormat
from fewshot_gp.methods import CDKT
from fewshot_gp.methods.episodic_data import EpisodicDataModule
from fewshot_gp.methods.weight_average import WeightAverage
from fewshot_gp.models.cdkt import mean_field
from fewshot_gp.models.cdkt.likelihood import log_likelihood

OBJECTIVES = [
    {"ml_bound": "augmented"},
    {"ml_bound": "gaussian"},
    {"objective": "pl", "pl_average": "logs"},
    {"objective": "pl", "pl_average": "probabilities"},
]
SMALL = EpisodeShape(3, (1, 3, 2), 2)


def on_features(width=8, **keys):
    model = CDKT(**keys)
    model.predictor = model.build_predictor(FeatureFormat(width))
    return model


@pytest.mark.parametrize("objective", OBJECTIVES, ids=str)
@pytest.mark.parametrize("kernel", BASE_KERNELS)
@pytest.mark.parametrize("bfloat16", [False, True])
@pytest.mark.slow
def test_losses_and_gradients_stay_finite(objective, kernel, bfloat16):
    shape = EpisodeShape(5, 1, 16)
    for temperature, prior_mean, make, batch_norm in itertools.product(
        (0.05, 1.0), (0.0, -5.0), (torch.zeros, torch.ones, torch.randn), (False, True)
    ):
        keys = {"temperature": temperature, "prior_mean": prior_mean, "batch_norm": batch_norm, "samples": 16}
        model, x = on_features(kernel=kernel, learn_prior_mean=True, **keys, **objective), make(85, 8).requires_grad_()
        with torch.autocast("cpu", enabled=bfloat16):
            features = model.predictor.embed(x)
        loss = model.loss(*shape.split(features[None]))
        loss.backward()
        results = [loss, x.grad, *(parameter.grad for parameter in model.parameters())]
        assert all(result.isfinite().all() for result in results), (keys, make)
        if objective is OBJECTIVES[0]:  # No prediction depends on it.
            prediction = model.predictor.predict(shape.split(features.detach()[None])[0])
            assert all(part.isfinite().all() for part in prediction), (keys, make)


@pytest.mark.parametrize("average", ["logs", "probabilities"])
def test_pl_equals_plain_monte_carlo(average):
    model = on_features(objective="pl", pl_average=average, temperature=0.5, samples=4096)
    tasks, labels = SMALL.split(torch.randn(2, 12, 8))
    mean, variance = model.predictor.latents(tasks, sweeps=2)
    logs = log_likelihood(mean + variance.sqrt() * torch.randn(50_000, *mean.shape), 0.5)
    logs = logs.mean(0) if average == "logs" else logs.exp().mean(0).log()
    assert_close(model.loss(tasks, labels), -logs.gather(2, labels[..., None]).mean(), rtol=0, atol=0.01)


def test_pl_is_differentiated_through_the_sweeps():
    model = on_features(4, objective="pl", temperature=0.5, train_sweeps=3, samples=8).double()
    assert torch.autograd.gradcheck(
        lambda x: model.loss(*SMALL.split(x)), torch.randn(1, 12, 4).double().requires_grad_(), fast_mode=True
    )


def test_the_gaussian_bound_lies_between_the_augmented_one_and_the_evidence():
    x, keys = torch.randn(1, 6, 8), {"temperature": 1.0, "prior_mean": -1.0, "train_sweeps": 30, "samples": 2048}
    shape, models = EpisodeShape(3, 1, 1), [on_features(ml_bound=bound, **keys) for bound in ("augmented", "gaussian")]
    augmented, gaussian = (-6 * model.loss(*shape.split(x)) for model in models)
    gp = models[0].predictor
    latents = torch.linalg.cholesky(gp.scale * gp.base.gram(x[0])) @ torch.randn(100_000, 6, 3) - 1
    evidence = log_likelihood(latents, 1.0)[:, range(6), shape.labels].sum(1).exp().mean().log()
    assert augmented < gaussian < evidence


@pytest.mark.parametrize("objective", OBJECTIVES, ids=str)
def test_a_batch_s_loss_is_the_mean_of_its_episodes(objective):
    model, x = on_features(**objective), torch.randn(3, 12, 8)
    assert_close(model.loss(*SMALL.split(x)), torch.stack([model.loss(*SMALL.split(e[None])) for e in x]).mean())


def test_a_kernel_that_is_not_positive_gives_nan_and_no_wrong_answer():
    assert mean_field.infer(-100 * torch.eye(3), torch.eye(3), 0.2, 0.0, 1).mean.isnan().all()


@pytest.mark.parametrize("learn", [False, True])
def test_each_parameter_has_its_own_rate_and_only_matrices_decay(learn):
    model = on_features(kernel="rbf", learn_prior_mean=learn, batch_norm=True, lr=0.3, kernel_lr=0.2, weight_decay=0.1)
    names = {parameter: name for name, parameter in model.predictor.named_parameters()}
    groups = model.configure_optimizers().param_groups
    assert {(g["lr"], g["weight_decay"]): {names[p] for p in g["params"]} for g in groups} == {
        (0.3, 0.1): {"backbone.weight"},
        (0.3, 0): {"norm.weight", "norm.bias"},
        (0.2, 0): {"raw_scale", "base.raw_length", *["mean"] * learn},
    }


def test_the_paper_s_recipe_is_its_protocol_and_a_key_overrides_it():
    model = CDKT(recipe="paper", temperature=1.0)
    settings = model.settings
    assert (settings.temperature, settings.prior_mean, settings.average_steps, settings.samples) == (1, 0, 0, 1000)
    assert (model.lr, settings.kernel_lr, settings.weight_decay, settings.pl_average) == (1e-3, 1e-4, 0, "logs")
    for dataset, given, used in [("cub", None, "paper"), ("cub", "light", "light"), ("omniglot", None, "none")]:
        data = EpisodicDataModule(dataset, augmentation=given)
        assert (data.augmentation or model.needs(data, fits=True).augmentation) == used


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"pl_average": "logs"}, "does not apply to the objective ml"),
        ({"objective": "pl", "ml_bound": "gaussian"}, "does not apply to the objective pl"),
        ({"kernel": "rfb"}, "Unknown kernel"),
        ({"temperature": 0}, "above 0"),
        ({"prior_mean": float("nan")}, "finite"),
        ({"average_steps": -1}, "at least 0"),
        ({"backbone": "conv5"}, "Did you mean conv"),
    ],
)
def test_a_bad_key_is_explained(keys, message):
    with pytest.raises(FewShotError, match=message):
        CDKT(**keys)


def test_the_average_follows_its_formula():
    trained, average, expected = torch.nn.BatchNorm1d(1), torch.nn.BatchNorm1d(1), 0.0
    averaging = WeightAverage(trained, average, steps=4)
    for step in range(1, 50):
        trained.bias.data.fill_(step)
        trained.running_mean.fill_(step)
        averaging.update(step)
        expected += max(9 / (step + 9), 1 / 4) * (step - expected)
    assert average.bias.item() == average.running_mean.item() == pytest.approx(expected)


def test_it_trains_under_a_plain_trainer(data_root):
    data = EpisodicDataModule("cub", queries=3, val_episodes=5, image_size=16, root=str(data_root), download=False)
    model, trainer = CDKT(), Trainer(max_epochs=1, limit_train_batches=5, logger=False, accelerator="cpu")
    trainer.fit(model, data)
    assert trainer.callback_metrics["val/accuracy"] > 0.5
    assert 0 < model.average.raw_scale.abs() < model.predictor.raw_scale.abs()


def test_repeating_a_class_s_support_images_gains_it_nothing():
    x, equal, unequal = torch.randn(1, 12, 8), EpisodeShape(3, 2, 2), EpisodeShape(3, (2, 6, 2), 2)
    repeated = x[:, [0, 1, *[2, 3] * 3, *range(4, 12)]]
    balanced, plain = (on_features(balance_classes=balance).predictor for balance in (True, False))
    expected = plain.scores(equal.split(x)[0])
    assert_close(balanced.scores(equal.split(x)[0]), expected)
    assert_close(balanced.scores(unequal.split(repeated)[0]), expected, rtol=0, atol=1e-4)
    assert (plain.scores(unequal.split(repeated)[0]) - expected).abs().max() > 0.05


@pytest.mark.parametrize("shots", [5, 10])
def test_the_default_keeps_up_with_class_means_when_all_features_are_much_alike(shots):
    # Features after a ReLU share a large common part, and their classes differ in spread.
    shape = EpisodeShape(5, shots, 20)
    centres = 0.35 * torch.randn(20, 5, 24)
    spreads = 0.3 + 0.6 * torch.rand(20, 5, 1)
    labels = torch.from_numpy(shape.labels)
    tasks, truth = shape.split(2.5 + centres[:, labels] + spreads[:, labels] * torch.randn(20, len(labels), 24))
    nearest_mean = torch.cdist(tasks.query, tasks.class_means()).argmin(-1)

    def accuracy(guesses):
        return (guesses == truth).float().mean()

    default = accuracy(on_features(24).predictor.scores(tasks).argmax(-1))
    converged = accuracy(on_features(24, test_sweeps=30).predictor.scores(tasks).argmax(-1))
    assert default > accuracy(nearest_mean) - 0.04
    assert default > converged + 0.05


def test_mirrored_features_are_averaged_for_predictions_only():
    gp = CDKT(average_mirrored=True).build_predictor(ImageFormat(32)).eval()
    images = torch.rand(3, 3, 32, 32)
    assert_close(gp.embed(images), (gp.backbone(images) + gp.backbone(images.flip(-1))) / 2)
    assert_close(gp.train().embed(images), gp.backbone(images))
    with pytest.raises(FewShotError, match="is a frozen encoder"):
        CDKT("clip_rn50", average_mirrored=True)
