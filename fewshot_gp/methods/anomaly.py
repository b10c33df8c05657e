"""The detectors of defects as LightningModules. The methods themselves are in `models/anomaly/`."""

from typing import Any

from typing_extensions import override

from fewshot_gp._util import ranks
from fewshot_gp.api.inspection.answers import Inspection
from fewshot_gp.api.inspection.inspector import Inspector
from fewshot_gp.api.inspection.learning import fit_detector, require_learnable
from fewshot_gp.api.options import ImageOptions
from fewshot_gp.errors import FewShotError
from fewshot_gp.evaluation.anomaly_metrics import Tested, measure_detector
from fewshot_gp.evaluation.boards import Measurements
from fewshot_gp.evaluation.callback import log_figures
from fewshot_gp.features.networks import Networks
from fewshot_gp.images.reading import UnreadableImage
from fewshot_gp.methods.anomaly_data import AnomalyDataModule, PartsBatch
from fewshot_gp.methods.image_files import ImageFileMethod
from fewshot_gp.models.anomaly.detector import FALSE_ALARM_RATE, Detector
from fewshot_gp.models.anomaly.gp_detector import GPDetector
from fewshot_gp.models.anomaly.neighbours import AnomalyDINODetector, PatchCoreDetector
from fewshot_gp.saved import SavedModel


class AnomalyMethod(ImageFileMethod):
    """A method that finds defects.

    Args:
        detector: One that has its settings, and has learnt nothing.

    Attributes:
        tested: The answers of the latest test, with their labels.
    """

    data_class = AnomalyDataModule

    def __init__(self, detector: Detector) -> None:
        super().__init__()
        self.tested: list[Tested] = []
        self._blank = detector
        self._inspector: Inspector | None = None

    def inspector(self) -> Inspector:
        """Return the fitted model with its encoder."""
        model = self.saved_model()
        networks, options = self._encoders()
        if self._inspector is None or self._inspector.saved is not model or self._inspector.networks is not networks:
            self._inspector = Inspector(model, networks, options)
        return self._inspector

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
    def _admit(self, networks: Networks, options: ImageOptions) -> None:
        require_learnable(self._blank, self._data.stages["train"], networks, options)

    @override
    def _fit(self, networks: Networks, options: ImageOptions) -> tuple[SavedModel, dict[str, float]]:
        self._blank.seed = self._data.seed
        fitted = fit_detector(self._blank, self._data.stages["train"], networks, options)
        return fitted.saved, {"train/threshold": fitted.detector.alarm().threshold}

    @override
    def _answers(self, images: Any) -> list[Inspection]:
        return list(self.inspector().stream(images))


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
