"""CDKT as a LightningModule. The method itself is in `models/cdkt/`."""

from dataclasses import replace
from typing import Any, Literal

import torch
from torch import Tensor
from typing_extensions import override

from fewshot_gp.data.episodic.augmentation import AugmentationName
from fewshot_gp.encoders.backbones import InputFormat, frozen_encoder, require_trained_network
from fewshot_gp.methods.episodic import EpisodicMethod
from fewshot_gp.models.cdkt.objectives import marginal, predictive
from fewshot_gp.models.cdkt.predictor import SHARED_KEYS, CDKTPredictor
from fewshot_gp.models.cdkt.recipes import Average, Bound, Objective, settle
from fewshot_gp.records import Tasks


class CDKT(EpisodicMethod[CDKTPredictor]):
    """A deep-kernel GP classifier, with mean-field inference inside each episode and gradient steps across episodes.

    Args:
        backbone: The network: conv4, conv6, resnet10, timm:NAME, or a frozen encoder such as hf:facebook/dinov2-small.
        recipe: `default`, or the published `paper`. It decides each argument below that is left unset.
        objective: `ml` bounds the evidence of support and query together. `pl` predicts the query from the support.
        ml_bound: The bound for `ml`: the `augmented` model's closed form, or the tighter, sampled `gaussian` one.
        pl_average: Whether `pl` averages the draws' `probabilities`, or their `logs`.
        kernel: The base kernel: cosine, linear, rbf, laplacian, matern, polynomial, or a plugin's.
        temperature: The temperature τ of the logistic-softmax likelihood.
        prior_mean: The latent functions' constant prior mean, or where it starts.
        learn_prior_mean: Whether the prior mean is learnt.
        batch_norm: Whether the features are batch-normalised.
        balance_classes: Whether each class of a support set counts the same, however many images it has.
        train_sweeps: The number of mean-field sweeps in a training episode.
        test_sweeps: The number of mean-field sweeps in a validation or test episode.
        samples: The number of quasi-random draws behind each average of the likelihood.
        lr: Adam's learning rate for the network: 1e-3; 1e-4 from pre-trained weights or `initial_model`; 1e-5
            for a head.
        kernel_lr: Adam's learning rate for the kernel and the prior mean.
        weight_decay: AdamW's weight decay, on matrices and filters.
        average_steps: The most steps that the tested weights are averaged over. 0 tests the last step's own.
        adapt_to_support: Whether each support set centres and whitens the features. By default, on a frozen encoder.
        average_mirrored: Whether predictions average an image's features with those of its mirror image.
        initial_model: The saved model of any episodic method with the same backbone, whose network to start from.
        muon_lr: If given, convolution filters are trained by Muon at this learning rate, such as 0.03, and not by Adam.

    Examples:
        ```python
        data = EpisodicDataModule("cub", root="data")
        model = CDKT(backbone="conv4")
        trainer = pl.Trainer(max_epochs=10)
        trainer.fit(model, datamodule=data)
        trainer.test(model, datamodule=data)
        model.save_model("model")
        ```
    """

    name = "cdkt"

    def __init__(
        self,
        backbone: str = "conv4",
        recipe: Literal["default", "paper"] = "default",
        objective: Objective | None = None,
        ml_bound: Bound | None = None,
        pl_average: Average | None = None,
        kernel: str | None = None,
        temperature: float | None = None,
        prior_mean: float | None = None,
        learn_prior_mean: bool | None = None,
        batch_norm: bool | None = None,
        balance_classes: bool | None = None,
        train_sweeps: int | None = None,
        test_sweeps: int | None = None,
        samples: int | None = None,
        lr: float | None = None,
        kernel_lr: float | None = None,
        weight_decay: float | None = None,
        average_steps: int | None = None,
        adapt_to_support: bool | None = None,
        average_mirrored: bool | None = None,
        initial_model: str | None = None,
        muon_lr: float | None = None,
    ) -> None:
        if adapt_to_support is None and recipe == "default" and frozen_encoder(backbone):
            adapt_to_support = True
        settings = settle(
            recipe,
            objective=objective,
            ml_bound=ml_bound,
            pl_average=pl_average,
            kernel=kernel,
            temperature=temperature,
            prior_mean=prior_mean,
            learn_prior_mean=learn_prior_mean,
            batch_norm=batch_norm,
            balance_classes=balance_classes,
            train_sweeps=train_sweeps,
            test_sweeps=test_sweeps,
            samples=samples,
            lr=lr,
            kernel_lr=kernel_lr,
            weight_decay=weight_decay,
            average_steps=average_steps,
            adapt_to_support=adapt_to_support,
            average_mirrored=average_mirrored,
        )
        if settings.average_mirrored:
            require_trained_network("average_mirrored", backbone)
        super().__init__(backbone, settings.lr, settings.weight_decay, settings.average_steps, initial_model, muon_lr)
        self.recipe = recipe
        self.settings = settings
        self._sweeps_were_given = test_sweeps is not None

    @override
    def augmentation(self, drawings: bool) -> AugmentationName:
        if self.recipe == "paper":
            return "none" if drawings else "paper"
        return super().augmentation(drawings)

    @override
    def build_predictor(self, inputs: InputFormat) -> CDKTPredictor:
        shared = {key: getattr(self.settings, key) for key in SHARED_KEYS}
        return CDKTPredictor(self.backbone, inputs, sweeps=self.settings.test_sweeps, **shared)

    @override
    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        checkpoint["test_sweeps"] = self.settings.test_sweeps

    @override
    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(checkpoint)
        if self._sweeps_were_given:
            return
        # A run keeps the default that it began with.
        self.settings = replace(self.settings, test_sweeps=checkpoint["test_sweeps"])
        best = [] if self._fitted is None else [self.tested]
        for network in (*self.modules(), *best):
            if isinstance(network, CDKTPredictor):
                network.sweeps = self.settings.test_sweeps

    @override
    def parameter_groups(self) -> list[dict[str, Any]]:
        of_the_gp = self.predictor.gp_parameters()
        groups = super().parameter_groups()
        for group in groups:
            group["params"] = [parameter for parameter in group["params"] if parameter not in set(of_the_gp)]
        return [*groups, {"params": of_the_gp, "lr": self.settings.kernel_lr}]

    @override
    @torch.no_grad()
    def kernel_matrices(self) -> list[tuple[str, Tensor]]:
        features = self.first_test_episode()
        gp = self.tested.to(features.device)
        return [(self.backbone, gp.scale * gp.base.gram(features))]

    @override
    def loss(self, tasks: Tasks, query_labels: Tensor) -> Tensor:
        objective = predictive if self.settings.objective == "pl" else marginal
        return -objective(self.predictor, self.settings, tasks, query_labels).mean()
