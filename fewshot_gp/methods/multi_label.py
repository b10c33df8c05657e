"""The model of several labels an image as a LightningModule. The method itself is in `models/multi_label/`."""

from typing import Any

import torch
from torch import Tensor
from typing_extensions import override

from fewshot_gp._util import ranks
from fewshot_gp.api.image_model import ImageModel
from fewshot_gp.api.options import ImageOptions
from fewshot_gp.api.tagging.answers import MultiLabelAnswer
from fewshot_gp.api.tagging.learning import learn_tags, require_learnable
from fewshot_gp.api.tagging.tagger import Tagger
from fewshot_gp.errors import FewShotError
from fewshot_gp.evaluation.boards import Measurements
from fewshot_gp.evaluation.callback import log_figures
from fewshot_gp.evaluation.multi_label_metrics import measure_labels, summarise_labels
from fewshot_gp.features.networks import Networks
from fewshot_gp.images.reading import UnreadableImage
from fewshot_gp.methods.image_files import ImageFileMethod
from fewshot_gp.methods.multi_label_data import MultiLabelDataModule, TaggedBatch
from fewshot_gp.models.multi_label.predictor import MultiLabelPredictor
from fewshot_gp.saved import SavedModel


class GPMultiLabel(ImageFileMethod):
    """Gives an image several labels, with one GP for all of them. It has no settings.

    Attributes:
        tested: The answers of the latest test, each with its targets [C].

    Examples:
        ```python
        data = MultiLabelDataModule("leaves/labels.csv", test_path="leaves/test.csv")
        model = GPMultiLabel()
        trainer = pl.Trainer(max_epochs=1)
        trainer.fit(model, datamodule=data)
        trainer.test(model, datamodule=data)
        ```
    """

    name = MultiLabelPredictor.kind
    data_class = MultiLabelDataModule

    def __init__(self) -> None:
        super().__init__()
        self.tested: list[tuple[MultiLabelAnswer, Tensor]] = []

    def tagger(self) -> Tagger:
        """Return the fitted model with its encoders."""
        return Tagger(ImageModel(self.saved_model(), *self._encoders(), None))

    @override
    def on_test_epoch_start(self) -> None:
        self._model_on(self.device)
        self.tested = []

    @override
    def test_step(self, batch: TaggedBatch | None, batch_index: int) -> None:
        if batch is None:
            return
        if not isinstance(batch, TaggedBatch):
            raise FewShotError(f"{self.name} is tested on the batches of a MultiLabelDataModule.")
        for answer, targets in zip(self(batch), batch.targets.cpu(), strict=True):
            if answer.error is not None:
                raise UnreadableImage(answer.path, answer.error)
            self.tested.append((answer, targets))

    @override
    def on_test_epoch_end(self) -> None:
        self.tested = [tested for own in ranks.exchange(self.tested) for tested in own]
        tagger = self.tagger()
        probabilities = torch.tensor([list(answer.probabilities.values()) for answer, _ in self.tested])
        targets = torch.stack([targets for _, targets in self.tested])
        figures = summarise_labels(
            measure_labels(tagger.labels, probabilities, tagger.predictor.link.thresholds, targets)
        )
        figures["abstained"] = sum(answer.abstain for answer, _ in self.tested) / len(self.tested)
        self.results = Measurements(figures, {})
        log_figures(self, "test", {name: x for name, x in figures.items() if not name.startswith("label/")})

    @override
    def _admit(self, networks: Networks, options: ImageOptions) -> None:
        require_learnable(self._data.stages["train"].targets(self._data.labels))

    @override
    def _fit(self, networks: Networks, options: ImageOptions) -> tuple[SavedModel, dict[str, float]]:
        tagger = learn_tags(options, networks, self._data.stages["train"], sentences=self._data.sentences)
        names = "train/weight_of_the_image", "train/weight_of_the_name", "train/weight_of_the_places"
        return tagger.model.saved, dict(zip(names, tagger.predictor.link.factors.tolist(), strict=True))

    @override
    def _answers(self, images: Any) -> list[MultiLabelAnswer]:
        return list(self.tagger().stream(images))
