"""`AnomalyDetector`: from a folder of good images to scores, p-values and heat maps, in Python."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from fewshot_gp._util.files import Place
from fewshot_gp.api.inspection.answers import Inspection
from fewshot_gp.api.inspection.inspector import Inspector
from fewshot_gp.api.inspection.learning import add_images, admit, fit_detector
from fewshot_gp.api.inspection.pages import DefectMap, Inspections
from fewshot_gp.api.options import ImageOptions
from fewshot_gp.data.folders import ImageInput, as_items
from fewshot_gp.data.own.parts import given_parts, screened
from fewshot_gp.encoders.presets import PATCH_ENCODER
from fewshot_gp.errors import FewShotError
from fewshot_gp.images.reading import UnreadableImage, read_image
from fewshot_gp.models.anomaly.detector import FALSE_ALARM_RATE
from fewshot_gp.models.anomaly.gp_detector import GPDetector

if TYPE_CHECKING:
    from fewshot_gp.api.export.detectors import DetectorAgreement

Images = ImageInput | Iterable[ImageInput]


class AnomalyDetector:
    """Finds defects in images, after seeing only good ones.

    An image is a path, a PIL image, an array or a file's bytes.

    Args:
        encoders: The name of one frozen vision transformer.
        false_alarm_rate: The share of good images that may be flagged.
        resolution: The side of a square with as many pixels as an image is resized to. By default twice the encoder's
            usual side, so 448. Raise it if the defects are very small.
        seed: Decides which good patches the model keeps.
        **options: `ImageClassifier`'s `device`, `batch_size`, `cache_dir`, `skip_unreadable` and reading options.

    Examples:
        ```python
        detector = AnomalyDetector().fit("good_parts")
        for answer in detector.predict("new_parts"):
            print(answer.path, answer.score, answer.p_value, answer.anomalous)
        ```
    """

    def __init__(
        self,
        encoders: str | Sequence[str] = PATCH_ENCODER,
        *,
        false_alarm_rate: float = FALSE_ALARM_RATE,
        resolution: int | None = None,
        seed: int = 0,
        **options: Any,
    ) -> None:
        self.options = ImageOptions.of(encoders, **options)
        self._blank = GPDetector(resolution, false_alarm_rate, seed)
        self._model: Inspector | None = None

    @classmethod
    def load(
        cls,
        folder: Place,
        encoders: str | Sequence[str] | None = None,
        *,
        false_alarm_rate: float | None = None,
        **options: Any,
    ) -> Self:
        """Open a saved detector.

        Args:
            folder: A folder that `save` wrote, a run's folder, or the `model/` in that.
            encoders: Where the model's own encoder now lies, if it has moved.
            false_alarm_rate: Another rate than the one that it was saved with.
            **options: `ImageClassifier`'s `device`, `batch_size`, `cache_dir`, `skip_unreadable` and reading options.

        Returns:
            The detector.
        """
        model = Inspector.load(folder, ImageOptions.of(encoders or (), **options)).with_rate(false_alarm_rate)
        own = model.detector
        detector = cls(false_alarm_rate=own.false_alarm_rate, resolution=own.resolution, seed=own.seed)
        detector.options = model.options
        detector._model = model
        return detector

    @property
    def model(self) -> Inspector:
        """The fitted model with its encoder."""
        if self._model is None:
            raise FewShotError("The detector has seen no good image yet. Call fit first.")
        return self._model

    @property
    def false_alarm_rate(self) -> float:
        """The share of good images that may be flagged."""
        return self._blank.false_alarm_rate

    @property
    def held_out_scores(self) -> dict[str, float]:
        """Each good image's score under a model that lacks it, with the strangest first. Empty for a single group."""
        return {image.name: score for image, score in self.model.least_typical()}

    def fit(self, good: Images, bad: Images | None = None, *, groups: Iterable[Any] | None = None) -> Self:
        """Learn good images, and forget any others. If it fails, the detector stays as it was.

        Args:
            good: A folder of good images, a folder in MVTec AD's layout, a label file, or a list of images.
            bad: Any images that are known to be defective.
            groups: For a list of good images, a name for each. Those of one name, such as pictures of the same part,
                are held out together.

        Returns:
            This detector.
        """
        parts = given_parts(good, bad, groups)
        admit(parts)
        images = screened({"train": parts}, self.options.data.screen())["train"]
        networks = self.options.networks() if self._model is None else self._model.networks
        self._model = fit_detector(self._blank, images, networks, self.options)
        return self

    def add(
        self, good: Images | None = None, bad: Images | None = None, *, groups: Iterable[Any] | None = None
    ) -> Self:
        """Learn from mistakes, without the old images. The threshold is set again.

        Args:
            good: More good images, such as false alarms, in any form that `fit` takes.
            bad: Defective images, such as those that it has missed.
            groups: For a list of good images, the name of each one's group.

        Returns:
            This detector.
        """
        parts = given_parts(good, bad, groups)
        if not parts:
            raise FewShotError("There is no image to add. Give good ones, bad ones, or both.")
        admit(parts, self.model)
        images = screened({"train": parts}, self.options.data.screen(self.model.saved.encoding))["train"]
        self._model = add_images(self.model, images)
        return self

    def predict(self, images: Images, *, false_alarm_rate: float | None = None) -> list[Inspection]:
        """Inspect images, and return one `Inspection` for each.

        Args:
            images: An image or a folder, or a list of them. A folder gives all the images under it.
            false_alarm_rate: Another rate than the detector's own.

        Returns:
            The answers, in the order of the images. A notebook shows them with their heat maps.
        """
        return Inspections(self.stream(images, false_alarm_rate=false_alarm_rate), self.model.scans)

    def stream(self, images: Images, *, false_alarm_rate: float | None = None) -> Iterator[Inspection]:
        """Inspect any number of images in flat memory, and yield their answers one at a time.

        Args:
            images: An image or a folder, or any iterable of them.
            false_alarm_rate: Another rate than the detector's own.
        """
        return self.model.stream(images, false_alarm_rate)

    def explain(self, image: ImageInput | Inspection) -> DefectMap:
        """Show where an image is strange.

        Args:
            image: One image, or the answer for one.

        Returns:
            The image with its answer and its heat map, which a notebook shows as pictures.
        """
        if isinstance(image, Inspection):
            if image.path is None:
                raise FewShotError("That answer is of an image in memory. Give explain the image itself.")
            image = image.path
        items = list(as_items(image))
        if len(items) != 1:
            raise FewShotError(f"explain takes one image, but it is given {len(items):,}.")
        (answer,) = self.model.stream(items)  # type: ignore[arg-type]
        if answer.error is not None:
            raise UnreadableImage(items[0], answer.error)
        return DefectMap(answer, read_image(items[0], scans=self.model.scans))

    def save(self, folder: Place, overwrite: bool = False, *, with_encoders: bool = False) -> None:
        """Write the model into a folder that `load` and the commands open.

        Args:
            folder: Where to write it.
            overwrite: Whether to replace a model that is there already.
            with_encoders: Whether to put the encoder's weights in too, so that it loads without a network.
        """
        self.model.save(folder, overwrite, with_encoders)

    def export(self, file: Place, *, int8: bool = False, images: Images | None = None) -> "DetectorAgreement":
        """Write the model and its encoder as one ONNX file, and check that file.

        Args:
            file: Where to write it.
            int8: Whether to keep the encoder's weights in 8 bits.
            images: The images to check it on. By default, moved copies of some that it has learnt.

        Returns:
            How well the file's answers agree with this model's.
        """
        from fewshot_gp.api.export.detectors import export_detector  # torch's exporter is slow to import.

        return export_detector(self.model, Path(file).expanduser(), int8, images)
