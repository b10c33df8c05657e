"""The detectors of defects as LightningModules. The methods themselves are in `models/anomaly/`."""

from typing import Any, ClassVar

import torch
from pytorch_lightning import Trainer
from typing_extensions import override

from fewshot_gp._util import ranks
from fewshot_gp.api.inspection.answers import Inspection
from fewshot_gp.api.inspection.inspector import Inspector
from fewshot_gp.api.inspection.learning import fit_detector, require_learnable
from fewshot_gp.api.options import ImageOptions
from fewshot_gp.encoders.presets import PHOTO
from fewshot_gp.errors import FewShotError
from fewshot_gp.evaluation.anomaly_metrics import Tested, measure_detector
from fewshot_gp.evaluation.boards import Measurements
from fewshot_gp.evaluation.callback import log_figures
from fewshot_gp.features.networks import Networks
from fewshot_gp.images.reading import UnreadableImage
from fewshot_gp.methods.anomaly_data import AnomalyDataModule, AnomalyNeeds, PartsBatch
from fewshot_gp.methods.base import Method, require_supported
from fewshot_gp.models.anomaly.detector import FALSE_ALARM_RATE, Detector
from fewshot_gp.models.anomaly.gp_detector import GPDetector
from fewshot_gp.models.anomaly.neighbours import AnomalyDINODetector, PatchCoreDetector
from fewshot_gp.saved import SavedModel


class AnomalyMethod(Method):
    """A method that finds defects. It is fitted in one step, whatever `max_epochs` is.

    Args:
        detector: One that has its settings, and has learnt nothing.

    Attributes:
        tested: The answers of the latest test, with their labels.
    """

    data_class = AnomalyDataModule
    trainer_defaults: ClassVar[dict[str, Any]] = {"max_epochs": 1, "log_every_n_steps": 1}
    shares_fit = False

    def __init__(self, detector: Detector) -> None:
        super().__init__()
        self.automatic_optimization = False
        self.tested: list[Tested] = []
        self._blank = detector
        self._networks: Networks | None = None
        self._inspector: Inspector | None = None

    @property
    def data(self) -> AnomalyDataModule:
        """The DataModule that was loaded last."""
        return self._data

    def inspector(self) -> Inspector:
        """Return the fitted model with its encoder."""
        model = self.saved_model()
        if self._inspector is None or self._inspector.saved is not model:
            if self._networks is None:
                options = ImageOptions.of([encoder.name for encoder in model.encoders], device=str(self._fitted_device))
                self._networks = Networks(options.encoders, options.data.cache_dir, expected=model.encoders)
            else:
                options = self._options(self._fitted_device)
            self._inspector = Inspector(model, self._networks, options)
        return self._inspector

    def forward(self, images: Any) -> list[Inspection]:
        """Return the fitted model's answers for `images`: a `PartsBatch`, or what `AnomalyDetector` takes."""
        with torch.autocast(self._fitted_device.type, enabled=False):
            return list(self.inspector().stream(images.images if isinstance(images, PartsBatch) else images))

    @override
    def saved_model(self) -> SavedModel:
        if self._fitted is None:
            raise FewShotError(f"This {self.name} has not been fitted. Call trainer.fit first.")
        return self._fitted

    @override
    def needs(self, data: AnomalyDataModule, fits: bool) -> AnomalyNeeds:
        return AnomalyNeeds(None if fits else self.saved_model())

    @override
    def load_data(
        self, data: AnomalyDataModule, device: torch.device, fits: bool, trainer: Trainer | None = None
    ) -> None:
        needs = self.needs(data, fits)
        data.load(needs, device)
        if data is not self._data:
            self._networks = data.networks(needs.model)
            self._inspector = None
        self._data = data
        assert self._networks is not None
        if fits:
            require_learnable(self._blank, data.stages["train"], self._networks, self._options(device))
        self._networks.load()

    @override
    def prepare_fit(self, trainer: Trainer | None) -> None:
        self._blank.seed = self.data.seed

    @override
    def setup(self, stage: str) -> None:
        require_supported(self.trainer)
        data = self._current_data()
        if stage == "fit" and (data is None or self.trainer.world_size > 1):
            raise FewShotError(f"{self.name} is fitted on one device, and takes its images from an AnomalyDataModule.")
        if data is not None:
            self.load_data(data, self.trainer.strategy.root_device, stage == "fit", self.trainer)
        if stage == "fit":
            self.prepare_fit(self.trainer)

    @override
    def configure_optimizers(self) -> None:
        return None

    @override
    def training_step(self, batch: PartsBatch, batch_index: int) -> None:
        assert self._networks is not None
        with torch.autocast(self.device.type, enabled=False):
            fitted = fit_detector(self._blank, self.data.stages["train"], self._networks, self._options(self.device))
        self.use_model(fitted.saved, self.device)
        self.record({"train/threshold": fitted.detector.alarm().threshold}, self.global_step)
        self.optimizers().step()  # type: ignore[union-attr]  # Lightning counts an optimizer's steps.
        self.trainer.should_stop = True

    @override
    def on_test_epoch_start(self) -> None:
        self._model_on(self.device)
        self.tested = []

    @override
    def test_step(self, batch: PartsBatch | None, batch_index: int) -> None:
        if batch is None:
            return
        if not isinstance(batch, PartsBatch):
            raise FewShotError(f"{self.name} is tested on the batches of an AnomalyDataModule.")
        for answer, is_bad, mask in zip(self(batch), batch.is_bad, batch.masks, strict=True):
            if answer.error is not None:
                raise UnreadableImage(answer.path, answer.error)
            self.tested.append(Tested(answer, is_bad, mask))

    @override
    def on_test_epoch_end(self) -> None:
        self.tested = [tested for own in ranks.exchange(self.tested) for tested in own]
        scores = {
            name: sorted(x.answer.score or 0 for x in self.tested if x.is_bad == is_bad)
            for name, is_bad in (("good_scores", False), ("bad_scores", True))
        }
        self.results = Measurements(measure_detector(self.tested), scores)
        log_figures(self, "test", self.results.figures)

    @override
    def predict_step(self, batch: Any, batch_index: int) -> list[dict[str, Any]] | None:
        self._model_on(self.device)
        # Lightning rebuilds what a step returns, which a frozen dataclass does not allow.
        return None if batch is None else [vars(answer) for answer in self(batch)]

    def _options(self, device: torch.device) -> ImageOptions:
        return ImageOptions(self.data.encoders, [PHOTO], device, self.data.batch_size, self.data.options)


class GPAnomaly(AnomalyMethod):
    """Finds defects by the posterior variance of GPs on the patches of good images.

    Args:
        false_alarm_rate: The share of good images that may be flagged.
        resolution: The side of a square with as many pixels as an image is resized to. By default twice the encoder's.

    Examples:
        ```python
        data = AnomalyDataModule("mvtec/bottle", shots=4)
        model = GPAnomaly()
        trainer = pl.Trainer(max_epochs=1)
        trainer.fit(model, datamodule=data)
        trainer.test(model, datamodule=data)
        model.save_model("model")
        ```
    """

    name = GPDetector.method

    def __init__(self, false_alarm_rate: float = FALSE_ALARM_RATE, resolution: int | None = None) -> None:
        super().__init__(GPDetector(resolution, false_alarm_rate))


class PatchCore(AnomalyMethod):
    """PatchCore (Roth et al., 2022): the distance from an image's strangest patch to a coreset of good ones.

    Args:
        false_alarm_rate: The share of good images that may be flagged.
        resolution: The side of a square with as many pixels as an image is resized to. By default twice the encoder's.
        coreset: The share of the good patches that the memory bank keeps.
        neighbours: The number of good patches by whose distances the score is weighted. 1 leaves it unweighted.
    """

    name = PatchCoreDetector.method

    def __init__(
        self,
        false_alarm_rate: float = FALSE_ALARM_RATE,
        resolution: int | None = None,
        coreset: float = PatchCoreDetector.coreset,
        neighbours: int = PatchCoreDetector.neighbours,
    ) -> None:
        super().__init__(PatchCoreDetector(resolution, false_alarm_rate, coreset=coreset, neighbours=neighbours))


class AnomalyDINO(AnomalyMethod):
    """AnomalyDINO (Damm et al., 2025): the cosine distances from an image's patches to all good ones.

    Args:
        false_alarm_rate: The share of good images that may be flagged.
        resolution: The shorter side of the resized images. By default twice the encoder's.
        rotations: Whether each good image is also learnt at every multiple of 45 degrees.
        masking: Whether to score only the foreground, which suits an object on a plain background.
    """

    name = AnomalyDINODetector.method

    def __init__(
        self,
        false_alarm_rate: float = FALSE_ALARM_RATE,
        resolution: int | None = None,
        rotations: bool = True,
        masking: bool = False,
    ) -> None:
        turns = tuple(range(45, 360, 45)) if rotations else ()
        super().__init__(AnomalyDINODetector(resolution, false_alarm_rate, turns=turns, masking=masking))
