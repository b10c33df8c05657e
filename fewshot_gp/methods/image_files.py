"""The base classes of methods that read a user's image files themselves, and are fitted in one step."""

from abc import abstractmethod
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import torch
from pytorch_lightning import Trainer
from typing_extensions import override

from fewshot_gp._util.batching import chunks
from fewshot_gp._util.files import as_paths
from fewshot_gp.api.options import ImageOptions
from fewshot_gp.encoders.presets import PHOTO
from fewshot_gp.errors import FewShotError, require_at_least
from fewshot_gp.features.networks import Networks
from fewshot_gp.methods.base import Method, require_supported
from fewshot_gp.methods.data import Batches, FewShotDataModule, TestedImage
from fewshot_gp.saved import SavedModel


class FileNeeds(NamedTuple):
    """What a method needs an `ImageFileDataModule` to load.

    Attributes:
        model: A fitted model. If there is one, only test images are loaded.
    """

    model: SavedModel | None = None


class ImageFileDataModule(FewShotDataModule):
    """A DataModule whose batches hold image files, which are not decoded yet.

    Attributes:
        paths: The places of the images.
        test_paths: The places of separate test images.
        encoders: The names of the frozen encoders.
        shots: The number of training images to draw of each kind, or None for all.
        batch_size: The number of test images in a batch.
    """

    def _take(self, path: Any, test_path: Any, encoders: list[str], shots: int | None, batch_size: int) -> None:
        require_at_least(1, "data", shots=1 if shots is None else shots, batch_size=batch_size)
        self.paths: list[Path] = as_paths(path)
        self.test_paths: list[Path] = as_paths(test_path)
        self.encoders = encoders
        self.shots = shots
        self.batch_size = batch_size
        self.outliers = {}
        self._has_training_images: bool | None = None

    @abstractmethod
    def _load(self, model: SavedModel | None) -> None:
        """List and check the images: only those to test on if there is a fitted `model`."""

    @abstractmethod
    def _count(self, stage: str) -> int:
        """Return the number of loaded images of `train` or `test`."""

    @abstractmethod
    def _batch(self, stage: str, rows: range) -> Any:
        """Return some images of `train` or `test` as a batch, which has the files as `images`."""

    def networks(self, model: SavedModel | None = None) -> Networks:
        """Return the encoders, which must be those of `model` if one is given."""
        expected = () if model is None else model.encoders
        return Networks(self.encoders, self.options.cache_dir, self.options.download, expected=expected)

    def image_options(self, device: torch.device) -> ImageOptions:
        """Return how the images are to be read and encoded on `device`."""
        return ImageOptions(self.encoders, [PHOTO], device, self.batch_size, self.options)

    @override
    def fetch(self, needs: FileNeeds) -> None:
        self.networks(needs.model).load(text=True)

    @override
    def load(self, needs: FileNeeds | None = None, device: torch.device | str = "cpu") -> None:
        model = None if needs is None else needs.model
        if not (self._has_training_images or self._has_training_images is (model is None)):
            self._load(model)
            self.has_test = bool(self._count("test"))
            self._has_training_images = model is None

    @override
    def task(self) -> dict[str, Any]:
        shots = self.shots if self._has_training_images else None
        return {
            "dataset": "folder",
            "title": self._title,
            "shots": shots,
            "encoders": self.encoders,
            "synthetic": False,
        }

    @override
    def tested_image(self, item: int, position: int, predicted: int) -> TestedImage:
        raise FewShotError("The test images of this data have no single class.")

    @override
    def train_dataloader(self) -> Batches:
        """Return all training images as one batch."""
        return Batches(1, lambda _: self._batch("train", range(self._count("train"))))

    @override
    def test_dataloader(self) -> Batches:
        """Return the test images."""
        if not self.has_test:
            raise FewShotError("There are no test images. Give a test_path.")
        return self.predict_dataloader()

    @override
    def predict_dataloader(self) -> Batches:
        """Return the test images, or without any the training images."""
        stage = "test" if self.has_test else "train"
        parts: Any = chunks(range(self._count(stage)), self.batch_size)
        return Batches(len(parts), lambda number: self._batch(stage, parts[number])).own_share()

    @property
    def _title(self) -> str:
        return " + ".join(path.resolve().name for path in self.paths)


class ImageFileMethod(Method):
    """A method on an `ImageFileDataModule`. It is fitted in one step, whatever `max_epochs` is."""

    trainer_defaults: ClassVar[dict[str, Any]] = {"max_epochs": 1, "log_every_n_steps": 1}
    shares_fit = False

    def __init__(self) -> None:
        super().__init__()
        self.automatic_optimization = False
        self._networks: Networks | None = None

    @abstractmethod
    def _fit(self, networks: Networks, options: ImageOptions) -> tuple[SavedModel, dict[str, float]]:
        """Fit on the loaded training images, and return the model with the values to log."""

    @abstractmethod
    def _answers(self, images: Any) -> list[Any]:
        """Return the fitted model's answers for the `images`."""

    def _admit(self, networks: Networks, options: ImageOptions) -> None:
        """Refuse loaded training images that cannot be learnt."""

    def forward(self, images: Any) -> list[Any]:
        """Return the fitted model's answers for `images`: a batch of its DataModule, or what `predict` takes."""
        with torch.autocast(self._fitted_device.type, enabled=False):
            return self._answers(getattr(images, "images", images))

    @override
    def saved_model(self) -> SavedModel:
        if self._fitted is None:
            raise FewShotError(f"This {self.name} has not been fitted. Call trainer.fit first.")
        return self._fitted

    @override
    def needs(self, data: ImageFileDataModule, fits: bool) -> FileNeeds:
        return FileNeeds(None if fits else self.saved_model())

    @override
    def load_data(
        self, data: ImageFileDataModule, device: torch.device, fits: bool, trainer: Trainer | None = None
    ) -> None:
        needs = self.needs(data, fits)
        data.load(needs, device)
        if data is not self._data or self._networks is None:
            self._networks = data.networks(needs.model)
        self._data = data
        if fits:
            self._admit(self._networks, data.image_options(device))
        self._networks.load(text=fits)

    @override
    def prepare_fit(self, trainer: Trainer | None) -> None:
        """Do nothing, since the one step builds all."""

    @override
    def setup(self, stage: str) -> None:
        require_supported(self.trainer)
        data = self._current_data()
        if stage == "fit" and (data is None or self.trainer.world_size > 1):
            raise FewShotError(f"{self.name} is fitted on one device, on the images of {self.data_class.__name__}.")
        if data is not None:
            self.load_data(data, self.trainer.strategy.root_device, stage == "fit", self.trainer)

    @override
    def configure_optimizers(self) -> None:
        return None

    @override
    def training_step(self, batch: Any, batch_index: int) -> None:
        assert self._networks is not None
        with torch.autocast(self.device.type, enabled=False):
            model, logged = self._fit(self._networks, self._data.image_options(self.device))
        self.use_model(model, self.device)
        self.record(logged, self.global_step)
        self.optimizers().step()  # type: ignore[union-attr]  # Lightning counts an optimizer's steps.
        self.trainer.should_stop = True

    @override
    def predict_step(self, batch: Any, batch_index: int) -> list[dict[str, Any]] | None:
        self._model_on(self.device)
        # Lightning rebuilds what a step returns, which a frozen dataclass does not allow.
        return None if batch is None else [vars(answer) for answer in self(batch)]

    def _encoders(self) -> tuple[Networks, ImageOptions]:
        """Return the fitted model's encoders and how they read images, which any DataModule decides."""
        if self._data is not None and self._networks is not None:
            return self._networks, self._data.image_options(self._fitted_device)
        records = self.saved_model().encoders
        options = ImageOptions.of([encoder.name for encoder in records], device=str(self._fitted_device))
        self._networks = self._networks or Networks(options.encoders, options.data.cache_dir, expected=records)
        return self._networks, options
