"""The base class of methods that learn from episodes."""

import copy
import logging
from abc import abstractmethod
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import asdict, replace
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar, cast

import torch
from pytorch_lightning import Trainer
from pytorch_lightning.strategies import SingleDeviceStrategy
from pytorch_lightning.trainer.states import TrainerFn
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel
from torch.optim import AdamW, Optimizer
from typing_extensions import override

from fewshot_gp._util import ranks
from fewshot_gp._util.private_apis import first_training_batch, has_communication_hook
from fewshot_gp._util.seeding import generator
from fewshot_gp.data.episodic.augmentation import AugmentationName
from fewshot_gp.data.episodic.sets import EPISODIC_SETS
from fewshot_gp.encoders.backbones import (
    FeatureFormat,
    Head,
    InputFormat,
    build_backbone,
    frozen_encoder,
    is_pretrained,
    is_timm,
    require_trained_network,
)
from fewshot_gp.errors import FewShotError, brief, listing, require_at_least, require_positive
from fewshot_gp.evaluation.boards import CalibrationBoard
from fewshot_gp.evaluation.callback import log_figures
from fewshot_gp.images.reading import ImageFormat
from fewshot_gp.methods.base import Method, require_supported
from fewshot_gp.methods.cuda_graph import GraphedLoss
from fewshot_gp.methods.episodes import Episode, as_episode, checked_episodes, has_batch_axis
from fewshot_gp.methods.episodic_data import EpisodeNeeds, EpisodicDataModule, Minibatch, TrainingBatch
from fewshot_gp.methods.episodic_scoring import Scorer, embed_episode
from fewshot_gp.methods.initial_model import copy_backbone
from fewshot_gp.methods.loss_log import LossLog, diverged
from fewshot_gp.methods.muon import MuonWithAdamW
from fewshot_gp.methods.validation import Validated
from fewshot_gp.methods.weight_average import WeightAverage
from fewshot_gp.models.episodic import EpisodicPredictor
from fewshot_gp.records import Prediction, Tasks
from fewshot_gp.saved import SavedModel

log = logging.getLogger(__name__)

P = TypeVar("P", bound=EpisodicPredictor)

_LOGGED_WHILE_FITTING = ("accuracy", "nll", "ece")


class Best(NamedTuple):
    """The best validation so far: its accuracy, and the number of steps that had been taken."""

    score: float
    step: int


class EpisodicMethod(Method, Generic[P]):
    """A method that trains a network on episodes. A subclass gives `build_predictor` and `loss`.

    Validation episodes pick the best weights, and calibrate them. Those are what `trainer.test`, `trainer.predict`,
    a call of the module and `save_model` use. The network is built once its input is known.

    Args:
        backbone: The network's name. A subclass's constructor takes it first, and then its own keys.
        lr: Adam's learning rate. By default 1e-3; 1e-4 from pre-trained weights or `initial_model`; 1e-5 for a
            frozen encoder's head.
        weight_decay: AdamW's weight decay, on matrices and filters.
        average_steps: The most steps that the validated weights are averaged over. With 0 they are the last step's.
        initial_model: The folder of a saved model whose network the training starts from, if any.
        muon_lr: If given, convolution filters are trained by Muon at this learning rate, such as 0.03, and not by Adam.

    Attributes:
        predictor: The network that the optimizer moves.
        average: The running average of its weights, which is what is validated and saved; or None.
        best: The best validation so far, if there has been one.
        keep_best: Set it to False before the fit to use the latest weights, and not the best. A checkpoint that your
            own `ModelCheckpoint` picks then holds its own.
        capturable: Whether `loss` is the same GPU work in every step, and so can be replayed as a CUDA graph.
        minibatches: Whether it trains on plain minibatches, through `plain_loss`.
        training_classes: The number of classes that it trains on.
        bfloat16_on_cpu: Whether a backbone on pixels takes its training steps on a CPU in bfloat16, whatever the
            trainer's precision is. The `train` command sets it if the CPU has the instructions.

    Examples:
        ```python
        class Mine(EpisodicMethod):
            name = "mine"

            def __init__(self, backbone="conv4", lr=1e-3):
                super().__init__(backbone, lr, weight_decay=0, average_steps=0)

            def build_predictor(self, inputs):
                return MyPredictor(self.backbone, inputs)

            def loss(self, tasks, query_labels):
                return cross_entropy(self.predictor.scores(tasks).flatten(0, 1), query_labels.flatten())
        ```
    """

    data_class = EpisodicDataModule
    trainer_defaults: ClassVar[dict[str, Any]] = {"max_epochs": 600, "log_every_n_steps": 10}
    keep_best = True
    capturable = True
    minibatches = False
    bfloat16_on_cpu = False
    predictor: P
    average: P | None

    def __init__(
        self,
        backbone: str,
        lr: float | None,
        weight_decay: float,
        average_steps: int,
        initial_model: str | None = None,
        muon_lr: float | None = None,
    ) -> None:
        super().__init__()
        self.backbone = backbone
        self.encoder = frozen_encoder(backbone)
        self.initial_model = initial_model
        if initial_model is not None:
            require_trained_network("initial_model", backbone)
        if muon_lr is not None:
            require_trained_network("muon_lr", backbone)
            require_positive("model", muon_lr=muon_lr)
        self.muon_lr = muon_lr
        self.lr = self._usual_learning_rate() if lr is None else lr
        self.weight_decay = weight_decay
        self.average_steps = average_steps
        require_positive("model", lr=self.lr)
        require_at_least(0, "model", weight_decay=weight_decay, average_steps=average_steps)
        self.best: Best | None = None
        self.training_classes = 1
        self._input_is_guessed = False
        self._calibrated_on: EpisodicDataModule | None = None
        self._forward_context: Callable[[], AbstractContextManager[Any]] = nullcontext
        self._data_device = torch.device("cpu")
        self._losses: LossLog | None = None
        self._graph: GraphedLoss | None = None
        self._scorer: Scorer | None = None

    @abstractmethod
    def build_predictor(self, inputs: InputFormat) -> P:
        """Return a new network and classification rule, for images or features of the format `inputs`."""

    @abstractmethod
    def loss(self, tasks: Tasks, query_labels: Tensor) -> Tensor:
        """Return the mean loss of B embedded episodes, `tasks`, whose `query_labels` are [B, M]."""

    def plain_loss(self, features: Tensor, labels: Tensor) -> Tensor:
        """Return the loss of `features` [B, rows, D] with `labels` [B, rows], for a method that sets `minibatches`."""
        raise NotImplementedError

    def augmentation(self, drawings: bool) -> AugmentationName:
        """Return the augmentation to use unless `data.augmentation` is set. `drawings` are those of Omniglot."""
        return "growing"

    def parameter_groups(self) -> list[dict[str, Any]]:
        """Return the optimizer's groups of parameters. Only matrices and filters have weight decay."""
        parameters = list(self.predictor.parameters())
        return [
            {"params": [p for p in parameters if p.ndim > 1], "weight_decay": self.weight_decay},
            {"params": [p for p in parameters if p.ndim <= 1]},
        ]

    @property
    def data(self) -> EpisodicDataModule:
        """The DataModule that was loaded last."""
        return self._data

    @property
    def tested(self) -> P:
        """The network that tests and predicts: the best one that was validated, or else the latest."""
        return self._latest if self._fitted is None else cast(P, self._fitted.predictor)

    def build(self, inputs: InputFormat) -> None:
        """Build the network for images or features of the format `inputs`. A `Trainer` calls this by itself.

        Args:
            inputs: An `ImageFormat`, or a `FeatureFormat` for the head on a frozen encoder.
        """
        self._build(inputs, with_initial_weights=True)

    def forward(self, support: Any, support_labels: Tensor | None = None, query: Tensor | None = None) -> Tensor:
        """Classify queries from a support set, with the best weights so far. It computes no gradients.

        Args:
            support: The labelled images [S, channels, side, side], or a whole `Episode`.
            support_labels: Their classes, as any whole numbers, [S].
            query: The images to classify, [Q, channels, side, side]. All three may have a batch axis in front.

        Returns:
            The probabilities [Q, C] in float64, with a column for each label in rising order. They are calibrated if
            the model has been validated. A warning says so if they are not.
        """
        episode = as_episode(support if support_labels is None else (support, support_labels, query))
        episode = Episode(*episode[:3])
        self._build_for(episode)
        scorer = self._scorer_on(self.device)
        found = [outcome.prediction.probabilities for outcome in scorer.outcomes(episode, needs_labels=False)]
        return torch.stack(found) if has_batch_axis(episode) else found[0]

    @override
    def saved_model(self) -> SavedModel:
        if self._data is not None and self._calibrated_on is not self._data:
            self._calibrate_on_the_data()
        model = self._fitted or self._latest_model()
        if self.encoder is not None and not model.encoders:
            raise FewShotError(
                f"The model does not know the weights of its frozen encoder {self.encoder}, so it cannot be saved. "
                "Call trainer.validate with an EpisodicDataModule first."
            )
        return model

    @override
    def needs(self, data: EpisodicDataModule, fits: bool) -> EpisodeNeeds:
        needs = EpisodeNeeds(self.encoder, self.augmentation(data.dataset.image_format.ink), self.minibatches, fits)
        inputs = self._inputs()
        if isinstance(inputs, ImageFormat) and not self._input_is_guessed:
            needs = replace(needs, image_format=inputs)
        if self._fitted is not None and cast(P, self._fitted.predictor).calibration is not None:
            needs = replace(needs, fitted_encoding=self._fitted.encoding, fitted_encoders=tuple(self._fitted.encoders))
        return needs

    @override
    def fetch(self) -> None:
        if is_pretrained(self.backbone):
            build_backbone(self.backbone, ImageFormat(224), fetch_weights=True)

    @override
    def load_data(
        self, data: EpisodicDataModule, device: torch.device, fits: bool, trainer: Trainer | None = None
    ) -> None:
        data.load(self.needs(data, fits), device)
        is_new = data is not self._data
        self._data = data
        self._data_device = device
        if trainer is not None:
            self._forward_context = trainer.precision_plugin.forward_context
        if self._input_is_guessed:
            self._rebuild_for(data.stores.inputs)
        if is_new and not fits and self._inputs() is not None:
            self._warn_of_trained_classes()

    @override
    def use_model(self, model: SavedModel, device: torch.device) -> None:
        super().use_model(model, device)
        self._scorer = None

    @override
    def prepare_fit(self, trainer: Trainer | None) -> None:
        data = self.data
        if not self._is_built:
            torch.manual_seed(data.seed)  # Loading an encoder may have drawn numbers.
            self.training_classes = len(data.classes["train"]) * (4 if data.rotated_classes else 1)
            self.build(data.stores.inputs)
            self._warn_of_trained_classes()
            head = self.predictor.backbone
            if isinstance(head, Head):
                head.start_from(torch.from_numpy(data.stores.arrays["train"]), torch.tensor(data.training_labels))
                self._copy_to_average()
        for network in filter(None, (self.predictor, self.average)):
            network.trained_classes = list(dict.fromkeys([*network.trained_classes, *data.classes["train"]]))

    @override
    def setup(self, stage: str) -> None:
        trainer = self.trainer
        require_supported(trainer)
        self._forward_context = trainer.precision_plugin.forward_context
        data = self._current_data()
        if data is not None:
            self.load_data(data, trainer.strategy.root_device, stage == "fit", trainer)
            if stage == "fit":
                self.prepare_fit(trainer)
        elif stage == "fit":
            if self.minibatches:
                raise FewShotError(
                    f"{self.name} trains on minibatches of all classes, so it needs an EpisodicDataModule."
                )
            self._data = None
            self._build_for(first_training_batch(trainer))

    @override
    def configure_optimizers(self) -> Optimizer:
        if self.muon_lr is not None:
            return MuonWithAdamW(self.parameter_groups(), self.lr, self.muon_lr)
        # One launch a group spares the host much of a GPU step. Lightning cannot clip a fused optimizer's gradients.
        fused = self.device.type == "cuda" and not self.trainer.gradient_clip_val
        return AdamW(self.parameter_groups(), lr=self.lr, weight_decay=0, fused=fused or None)

    @override
    def on_fit_start(self) -> None:
        self._losses = LossLog(self)
        self._graph = None
        ddp = self.trainer.strategy.model
        if isinstance(ddp, DistributedDataParallel) and not has_communication_hook(ddp):
            ddp.register_comm_hook(None, ranks.average_gradients)
        if self.trainer.global_step == 0 and self.trainer.ckpt_path is None:
            self.best = None  # An earlier fit's accuracy may be that of other data.
        elif self._fitted is not None and cast(P, self._fitted.predictor).calibration is not None:
            self._calibrated_on = self._data

    @override
    def on_train_start(self) -> None:
        if self.average is not None:
            self._averaging = WeightAverage(self.predictor, self.average, self.average_steps)

    @override
    def training_step(self, batch: Any, batch_index: int) -> Tensor:
        if self.best is None:
            self._forget_model()
        loss = self._seeded_loss(batch) if isinstance(batch, TrainingBatch | Minibatch) else self._own_loss(batch)
        cast(LossLog, self._losses).add(loss)
        return loss

    def backbone_precision(self) -> AbstractContextManager[Any]:
        """Return the context of the backbone's training passes, which is bfloat16 if `bfloat16_on_cpu` applies."""
        in_bfloat16 = self.bfloat16_on_cpu and self.encoder is None and self.device.type == "cpu"
        return torch.autocast("cpu", torch.bfloat16) if in_bfloat16 else nullcontext()

    def batch_loss(self, items: Tensor, plans: Tensor, labels: Tensor | None = None) -> Tensor:
        """Return the loss of a `TrainingBatch` or a `Minibatch`, given as its `items`, `plans` and any `labels`."""
        # The images are augmented here, so that this is not done in the backbone's lower precision.
        inputs = list(map(self.data.stores.training_inputs, items, plans))
        with self.backbone_precision():
            # One episode a pass, so that batch norm sees the same images however episodes are grouped into steps.
            features = torch.stack([self.predictor.embed(episode) for episode in inputs])
        with torch.autocast(features.device.type, enabled=False):
            return self.loss(*self.data.shape.split(features)) if labels is None else self.plain_loss(features, labels)

    @override
    def backward(self, loss: Tensor, *args: Any, **kwargs: Any) -> None:
        with torch.autograd.set_multithreading_enabled(False):  # Handing over to a GPU's own thread is slow.
            super().backward(loss, *args, **kwargs)

    @override
    def optimizer_step(self, *args: Any, **kwargs: Any) -> None:
        trainer = self.trainer
        step = self.global_step + 1
        super().optimizer_step(*args, **kwargs)
        if self.average is not None:
            self._averaging.update(step)
        # Lightning validates on a schedule, and would leave the steps since the last validation unseen.
        is_last_epoch = trainer.current_epoch + 1 == trainer.max_epochs
        if step == trainer.max_steps or (is_last_epoch and trainer.is_last_batch):
            trainer.should_stop = True
            trainer.check_val_every_n_epoch = 1

    @override
    def on_train_end(self) -> None:
        self._require_finite()
        self._graph = None
        self._losses = None

    @override
    def on_validation_start(self) -> None:
        self._validated: list[Validated] = []
        if self._is_fitting:
            self._require_finite()
            ranks.copy_from_first(self.buffers())  # Each process has moved batch norm's statistics by its own episodes.
            model = SavedModel(self.name, self._latest)
        else:
            model = self._trained_model_on(self.device)
        self._validator = Scorer(model, self._current_data(), self._forward_context)
        if self._current_data() is not None:
            self._validator.embedded("val")

    @override
    def validation_step(self, batch: Any, batch_index: int, dataloader_idx: int = 0) -> dict[str, Tensor] | None:
        if dataloader_idx:
            raise FewShotError(f"{self.name} is calibrated on one validation loader, but it was given several.")
        if batch is None:  # This process has run out of batches.
            return None
        parts = self._validator.validate(batch)
        self._validated += parts
        return {"logits": torch.cat([x.scores for x in parts]), "labels": torch.cat([x.labels for x in parts])}

    @override
    def on_validation_epoch_end(self) -> None:
        own, self._validated = self._validated, []
        if self.trainer.sanity_checking:
            return
        parts = [part for share in ranks.exchange(own) for part in share]
        model = self._validator.calibrated_model(parts)
        figures = _measure(own, model)
        if self._is_fitting:
            self.record({f"val/{name}": figures[name] for name in _LOGGED_WHILE_FITTING}, self.global_step - 1)
            if self.keep_best and self.best is not None and figures["accuracy"] <= self.best.score:
                return
            self.best = Best(figures["accuracy"], self.global_step) if self.keep_best else None
        else:
            log_figures(self, "val", figures)
        self.use_model(model, self.device)
        data = self._current_data()
        has_seen_all = data is None or sum(part.episodes for part in parts) == data.episodes["val"]
        self._calibrated_on = self._data if has_seen_all else None

    @override
    def on_validation_end(self) -> None:
        del self._validator

    @override
    def on_test_start(self) -> None:
        self._begin_scoring()

    @override
    def test_step(self, batch: Any, batch_index: int, dataloader_idx: int = 0) -> dict[str, Tensor] | None:
        if batch is None:
            return None
        found = [self._record_outcome(x, dataloader_idx) for x in self._scorer_on(self.device).outcomes(batch)]
        tested = [outputs for outputs in found if outputs is not None]
        return {key: torch.cat([outputs[key] for outputs in tested]) for key in tested[0]} if tested else None

    @override
    def on_predict_start(self) -> None:
        self._begin_scoring()

    @override
    def predict_step(self, batch: Any, batch_index: int, dataloader_idx: int = 0) -> Prediction | None:
        if batch is None:
            return None
        found = [outcome.prediction for outcome in self._scorer_on(self.device).outcomes(batch, needs_labels=False)]
        return Prediction._make(map(torch.cat, zip(*found, strict=True)))

    def first_test_episode(self) -> Tensor:
        """Return the embedded images of the first test episode, sorted by class, as [rows, D]. It follows a test."""
        rows = self.data.samplers["test"].rows([0])[0][self.data.shape.labels.argsort(kind="stable")]
        return cast(Scorer, self._scorer).embedded("test")[rows]

    @override
    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if self._is_built:
            self._require_finite()
            inputs = asdict(self.predictor.inputs)
            checkpoint["network"] = {"inputs": inputs, "training_classes": self.training_classes}
        checkpoint["best"] = None if self.best is None else self.best._asdict()
        super().on_save_checkpoint(checkpoint)

    @override
    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(checkpoint)
        self.best = None if checkpoint["best"] is None else Best(**checkpoint["best"])
        self._calibrated_on = None
        network = checkpoint.get("network")
        if not self._is_built and network is not None:
            self.training_classes = network["training_classes"]
            inputs = network["inputs"]
            self._build(FeatureFormat(**inputs) if "width" in inputs else ImageFormat(**inputs))
        elif not self._is_built and checkpoint["state_dict"]:
            self._build_like(checkpoint["state_dict"], checkpoint.get("run_data"))
        if "best_weights" in checkpoint:  # An earlier release kept them without their calibration.
            self.load_state_dict(checkpoint["state_dict"])
            model = self._latest_model()
            cast(P, model.predictor).load_state_dict(checkpoint["best_weights"])
            self.use_model(model, next(self.parameters()).device)

    @override
    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False) -> Any:
        if not self._is_built and state_dict:
            self._build_like(state_dict, None)
        try:
            return super().load_state_dict(state_dict, strict, assign)
        except RuntimeError as error:
            raise FewShotError(
                f"The weights do not fit {self.name} with the backbone {self.backbone} and these arguments. "
                f"Give the ones that it was trained with. {brief(error, 300)}"
            ) from error

    @property
    def _is_built(self) -> bool:
        return "predictor" in self._modules

    @property
    def _is_fitting(self) -> bool:
        return self.trainer.state.fn == TrainerFn.FITTING

    @property
    def _latest(self) -> P:
        if not self._is_built:
            raise FewShotError(f"This {self.name} has not been trained. Call trainer.fit, or load a checkpoint.")
        return self.predictor if self.average is None else self.average

    def _usual_learning_rate(self) -> float:
        # Larger steps would wipe out what pre-training learnt.
        if self.encoder:
            return 1e-5
        return 1e-4 if is_pretrained(self.backbone) or self.initial_model is not None else 1e-3

    def _inputs(self) -> InputFormat | None:
        return self.tested.inputs if self._is_built or self._fitted is not None else None

    def _build(self, inputs: InputFormat, with_initial_weights: bool = False) -> None:
        if isinstance(inputs, FeatureFormat) != (self.encoder is not None):
            wanted = "features [N, D] of that encoder" if self.encoder else "images [N, channels, side, side]"
            raise FewShotError(f"With the backbone {self.backbone}, an episode must hold {wanted}.")
        with torch.inference_mode(False):
            self.predictor = self.build_predictor(inputs)
            if with_initial_weights and self.initial_model is not None:
                copy_backbone(self.initial_model, self.predictor)
            elif with_initial_weights and is_pretrained(self.backbone):
                self.predictor.fetch_weights()
            self.predictor.to(self.device)
            self._copy_to_average()

    def _copy_to_average(self) -> None:
        self.average = copy.deepcopy(self.predictor).requires_grad_(False) if self.average_steps else None

    def _build_for(self, batch: Any) -> None:
        """Build the network for a batch of the user's own, unless there is one for inputs that are known."""
        if self._inputs() is None or self._input_is_guessed:
            inputs = checked_episodes(batch, False, None)[0].input_format()
            if self._input_is_guessed:
                self._rebuild_for(inputs)
            else:
                self.build(inputs)

    def _build_like(self, weights: Mapping[str, Tensor], run_data: dict[str, Any] | None) -> None:
        """Build the network for `weights` that do not say what it takes. `run_data` is their run's `data` section."""
        classifier = weights.get("predictor.classifier.weight")
        self.training_classes = 1 if classifier is None else len(classifier)
        if "predictor.backbone.centre" in weights:
            self._build(FeatureFormat(len(weights["predictor.backbone.centre"])))
        elif self._data is not None:
            self._build(self.data.stores.inputs)
        elif run_data is not None and run_data["dataset"] in EPISODIC_SETS:
            usual = EPISODIC_SETS[run_data["dataset"]].image_format
            self._build(replace(usual, size=run_data.get("image_size") or usual.size))
        else:
            filters = next((tensor for tensor in weights.values() if tensor.ndim == 4), None)
            is_ink = filters is not None and filters.shape[1] == 1
            self._build(EPISODIC_SETS["omniglot" if is_ink else "cub"].image_format)
            self._input_is_guessed = True

    def _rebuild_for(self, inputs: InputFormat) -> None:
        """Move weights whose input was guessed into a network for the `inputs` that have now turned up."""
        self._input_is_guessed = False
        if inputs == self.predictor.inputs:
            return
        weights = self.state_dict()
        best = None if self._fitted is None else self.tested.state_dict()
        self._build(inputs)
        self.load_state_dict(weights)
        if best is not None:
            model = self._latest_model()
            cast(P, model.predictor).load_state_dict(best)
            self.use_model(model, self.device)

    def _latest_model(self) -> SavedModel:
        """Return a copy of the latest weights, not yet calibrated."""
        with torch.inference_mode(False):
            return SavedModel(self.name, copy.deepcopy(self._latest).requires_grad_(False).eval())

    def _forget_model(self) -> None:
        self._fitted = None
        self._scorer = None
        self._calibrated_on = None

    def _trained_model_on(self, device: torch.device) -> SavedModel:
        """Return the best model, or else a copy of the latest, on `device`. Neither need be calibrated."""
        if self._fitted is None:
            if self._is_built:
                ranks.copy_from_first(self.buffers())
            self.use_model(self._latest_model(), next(self.parameters()).device)
        return self._model_on(device)

    def _scorer_on(self, device: torch.device) -> Scorer:
        if self._scorer is not None and self._fitted_device == device:
            return self._scorer
        if self._fitted is None:  # The weights may still change, so no copy of them is kept.
            return Scorer(self._latest_model(), None, nullcontext)
        self._scorer = Scorer(self._model_on(device), self._data, self._forward_context)
        return self._scorer

    def _begin_scoring(self) -> None:
        if self._current_data() is not None and self._calibrated_on is not self._data:
            self._calibrate_on_the_data()
        self._scorer = Scorer(self._trained_model_on(self.device), self._current_data(), self._forward_context)
        self._scorer.embed_test_images()

    def _calibrate_on_the_data(self) -> None:
        """Calibrate the best weights on all validation episodes of the loaded data."""
        model = self._trained_model_on(self._data_device)
        if cast(P, model.predictor).calibration is not None:
            log.info(f"Calibrating the model again, on this run's {self.data.shape} validation episodes.")
        scorer = Scorer(model, self.data, self._forward_context)
        scorer.embedded("val")
        parts = [part for batch in self.data.evaluation_batches("val") for part in scorer.validate(batch)]
        self.use_model(scorer.calibrated_model(parts), self._data_device)
        self._calibrated_on = self.data

    def _warn_of_trained_classes(self) -> None:
        seen = sorted({*self.data.classes["val"], *self.data.classes["test"]}.intersection(self.tested.trained_classes))
        if seen:
            log.warning(
                f"The model was trained on classes with the names of these validation and test classes: "
                f"{listing(seen, 3)}. If they are the same classes, its figures are not few-shot ones."
            )

    def _seeded_loss(self, batch: TrainingBatch | Minibatch) -> Tensor:
        # float16 scales its loss before the backward pass, and some timm models read tensors on the host.
        can_replay = self.capturable and self.trainer.precision != "16-mixed" and not is_timm(self.backbone)
        is_alone = isinstance(self.trainer.strategy, SingleDeviceStrategy)  # DDP works on streams of its own.
        if self._graph is None and can_replay and is_alone and self.device.type == "cuda":
            self._graph = GraphedLoss(self.batch_loss, self.predictor, batch)
        if self._graph is None:  # Dropout must draw the same numbers in a resumed run, and others in each process.
            stream = generator(self.data.seed, "torch", self.data.episodes_seen + ranks.rank())
            torch.manual_seed(int(stream.integers(2**63)))
        return (self._graph or self.batch_loss)(*batch)

    def _own_loss(self, batch: Any) -> Tensor:
        losses = []
        for episode in checked_episodes(batch, True, self.predictor.inputs):
            tasks = embed_episode(self.predictor, episode)
            with torch.autocast(self.device.type, enabled=False):
                losses.append(self.loss(tasks, cast(Tensor, episode.query_labels)[None]))
        return torch.stack(losses).mean()

    def _require_finite(self) -> None:
        if self._losses is not None:
            self._losses.flush()
        weights = torch.cat([tensor.flatten() for tensor in self.predictor.state_dict().values()])
        if ranks.add_up((~weights.isfinite()).sum()):
            raise diverged(f"the weights are not finite after step {self.global_step:,}")


def _measure(own: list[Validated], model: SavedModel) -> dict[str, float]:
    """Return the figures over all processes' validation episodes, of which this one has `own`."""
    calibration = cast(EpisodicPredictor, model.predictor).calibration
    assert calibration is not None
    board = CalibrationBoard(torch.device("cpu"))
    for part in own:
        board.update(part.probabilities(calibration), part.raw_probabilities, part.labels)
    return board.compute().figures
