"""`ImageClassifier`: from a folder of images to predictions, in Python."""

import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, cast

import torch

from fewshot_gp._util.files import Place
from fewshot_gp._util.text import composed
from fewshot_gp.api.answers import Answer
from fewshot_gp.api.counting import count_classes, read_sample, require_labels_used
from fewshot_gp.api.explaining.explanation import Explanation, explain_image
from fewshot_gp.api.explaining.pages import Answers, of_classifier
from fewshot_gp.api.image_model import ImageModel
from fewshot_gp.api.learning import learn_ensemble
from fewshot_gp.api.options import ImageOptions
from fewshot_gp.api.shares import Shares
from fewshot_gp.api.support import with_support
from fewshot_gp.api.tagging.answers import MultiLabelAnswer
from fewshot_gp.api.tagging.learning import admit, learn_tags, with_grid
from fewshot_gp.api.tagging.pages import MultiLabelAnswers
from fewshot_gp.api.tagging.tagger import Tagger
from fewshot_gp.data.folders import ImageInput
from fewshot_gp.data.own.given import by_label
from fewshot_gp.data.own.tagged import TagListing, given_tagged, screened_tags
from fewshot_gp.encoders.presets import DEFAULT_ENCODERS, PHOTO
from fewshot_gp.errors import FewShotError
from fewshot_gp.models.multi_label.predictor import MultiLabelPredictor

if TYPE_CHECKING:
    from fewshot_gp.api.export.onnx_file import Agreement


class ImageClassifier:
    """Classifies images with the GP ensemble, or with the model of any run that `load` opens.

    An image is a path, a PIL image, an array or a file's bytes. Labelled images are class folders, a label file, a
    list of those, a mapping from labels to images and folders, or a list of images with a list of their labels.

    Args:
        encoders: The frozen encoders' names, or the preset `fast` or `best`. The first from open_clip also gives the
            zero-shot classifier.
        templates: That classifier's prompts, with `{}` for the class name.
        device: Where to compute. By default, a CUDA GPU if there is one.
        batch_size: The number of images that go through an encoder at once.
        cache_dir: The cache of the images' features, which the commands share.
        skip_unreadable: Whether to leave out labelled images that cannot be read, instead of stopping.
        multi_label: Whether an image may have any number of labels. Each image then takes a list of labels, and its
            answer is a `MultiLabelAnswer`.
        **reading: How images are read: `precision`, `reduce_jpegs`, `frame`, `pixel_range`, `bands` and `plane`, as
            `ReadingOptions` describes them.

    Examples:
        ```python
        model = ImageClassifier().fit("photos")  # one folder for each class
        for answer in model.predict("new_photos"):
            print(answer.path, answer.label, answer.confidence, answer.abstain)
        ```
    """

    def __init__(
        self,
        encoders: str | Sequence[str] = DEFAULT_ENCODERS,
        *,
        templates: Sequence[str] = (PHOTO,),
        device: str | None = None,
        batch_size: int = 16,
        cache_dir: Place | None = None,
        skip_unreadable: bool = False,
        multi_label: bool = False,
        **reading: Any,
    ) -> None:
        self.options = ImageOptions.of(
            encoders,
            templates=templates,
            device=device,
            batch_size=batch_size,
            cache_dir=cache_dir,
            skip_unreadable=skip_unreadable,
            **reading,
        )
        self.multi_label = multi_label
        if multi_label:
            self.options = replace(self.options, encoders=with_grid(self.options.encoders))
        self._model: ImageModel | None = None

    @classmethod
    def load(
        cls, folder: Place, encoders: str | Sequence[str] | None = None, *, lazy: bool = False, **options: Any
    ) -> Self:
        """Open a saved model. An episodic one has no classes until `fit` gives it a support set.

        Args:
            folder: A folder that `save` wrote, a run's folder, or the `model/` in that.
            encoders: Where the model's own encoders now lie, if they have moved.
            lazy: Whether to load and check the encoders only once an image is missing from the cache.
            **options: The constructor's other arguments.

        Returns:
            The classifier.
        """
        classifier = cls(encoders or (), **options)
        classifier._model = ImageModel.load(folder, classifier.options, lazy)
        classifier.options = classifier._model.options
        classifier.multi_label = isinstance(classifier._model.saved.predictor, MultiLabelPredictor)
        return classifier

    @property
    def model(self) -> ImageModel:
        """The fitted model with its encoders."""
        if self._model is None:
            raise FewShotError("The model has no classes yet. Call fit with labelled images first.")
        return self._model

    @property
    def encoders(self) -> list[str]:
        """The encoders' names."""
        return list(self.options.encoders)

    @property
    def device(self) -> torch.device:
        """Where it computes."""
        return self.options.device

    @property
    def is_episodic(self) -> bool:
        """Whether the model takes its classes from a support set."""
        return self._model is not None and self._model.is_episodic

    @property
    def classes(self) -> list[str]:
        """The class names."""
        return Tagger(self.model).labels if self.multi_label else list(self.model.head.classes)

    @property
    def examples(self) -> list[str]:
        """The paths of the labelled images, as they were given."""
        return [image.name for image in self.model.example_files.records]

    @property
    def accuracy_interval(self) -> tuple[float, float]:
        """A 90% interval for the accuracy on new images like the labelled ones, with all classes counting alike."""
        return self.model.head.held_out.accuracy_interval()

    @property
    def thresholds(self) -> dict[str, float]:
        """For a model of several labels, the probability from which each label is given."""
        if not self.multi_label:
            raise FewShotError("Only a model with multi_label=True has a threshold for each label.")
        return Tagger(self.model).thresholds

    def fit(
        self, images: Any = None, sentences: Any = None, *, labels: Any = None, classes: Iterable[str] = ()
    ) -> Self:
        """Learn labelled images, and forget any others. If it fails, the classifier stays as it was.

        Args:
            images: The labelled images, or with `labels` a list of images.
            sentences: A JSON file with sentences for each class, to use instead of the templates. The labels may also
                stand here, as in scikit-learn's `fit(X, y)`.
            labels: One label for each of the images. With `multi_label`, a list for each, which may be empty; or a
                mapping such as `{"rust": 1, "scab": 0}`, in which a label that is left out is unknown.
            classes: Classes that are known by their names, and need no image.

        Returns:
            This classifier.
        """
        return self._learn(images, sentences, labels, _new_names(classes, []), keeps_images=False)

    def add(
        self, images: Any = None, sentences: Any = None, *, labels: Any = None, classes: Iterable[str] = ()
    ) -> Self:
        """Learn more images or classes, as if all had been given to `fit` at once. Only the new images are encoded.

        Args:
            images: The labelled images, of old or new classes, in any form that `fit` takes.
            sentences: A JSON file with sentences for each new class, if the model was fitted with sentences.
            labels: One label for each of the images, or with `multi_label` a list for each.
            classes: New classes that are known by their names, and need no image.

        Returns:
            This classifier.
        """
        return self._learn(images, sentences, labels, _new_names(classes, self.classes), keeps_images=True)

    def predict(self, images: ImageInput | Iterable[ImageInput], **options: Any) -> list[Any]:
        """Classify images, and return one `Answer` for each.

        Args:
            images: An image or a folder, or a list of them. A folder gives all the images under it.
            **options: The other arguments of `stream`, such as `max_error` or `together`.

        Returns:
            The answers, in the order of the images. A notebook shows them as a table with pictures.
        """
        if self.multi_label:
            return MultiLabelAnswers(self.stream(images, **options), Tagger(self.model))
        return Answers(self.stream(images, **options), self.model.scans, self.model.example_files)

    def stream(
        self,
        images: ImageInput | Iterable[ImageInput],
        *,
        top: int = 3,
        examples: int = 3,
        coverage: float | None = None,
        abstain_rate: float | None = None,
        cache: bool = True,
        max_error: float | None = None,
        together: bool = False,
        suggested_first: bool = False,
        shares: Any = None,
    ) -> Iterator[Any]:
        """Classify any number of images, and yield their answers one at a time.

        Args:
            images: An image or a folder, or any iterable of them.
            top: How many of the likeliest classes each answer lists.
            examples: How many of the labelled images that weighed most each answer lists.
            coverage: The share of images whose set should hold their class. By default, the model's own.
            abstain_rate: The share of familiar images to abstain on. By default, the model's own.
            cache: Whether the files' features are looked for in the cache, and kept there.
            max_error: If given, abstain until at most this share of the answers is wrong.
            together: Whether to judge the images as one pile, in which each helps with the others.
            suggested_first: Whether to put first the images that are most worth a label.
            shares: The classes' shares among such images, if you know them, as in `{"healthy": 0.8}`. The
                probabilities, the sets and abstention then allow for them. By default all classes count alike.

        Returns:
            The answers. Memory stays flat, unless `together` or `suggested_first` needs all images' features at once.
        """
        if self.multi_label:
            if together or suggested_first or any(x is not None for x in (coverage, abstain_rate, max_error, shares)):
                raise FewShotError("A model of several labels has its own thresholds, and takes no option but cache.")
            return Tagger(self.model).stream(images, cache)
        return self.model.with_shares(shares).stream(
            images,
            top=top,
            examples=examples,
            coverage=coverage,
            abstain_rate=abstain_rate,
            cache=cache,
            max_error=max_error,
            together=together,
            suggested_first=suggested_first,
        )

    def estimate_shares(
        self, images: ImageInput | Iterable[ImageInput], labels: Any = None, *, cache: bool = True
    ) -> Shares:
        """Estimate each class's share of some images, with intervals that include the model's own error.

        Args:
            images: A folder, or a list of images and folders.
            labels: The labels of a random sample of those images: a label file, or a mapping from their paths or
                positions to labels. They narrow the intervals, and make them hold even where the model is poor.
            cache: Whether the files' features are looked for in the cache, and kept there.

        Returns:
            The shares and their 90% intervals, in the order of `classes`.
        """
        sample = read_sample(labels, self.model.head.classes)
        found = count_classes(self.model, images, sample, cache).shares
        require_labels_used(sample, found.labelled)
        return found

    def explain(
        self, image: ImageInput | Answer | MultiLabelAnswer, label: str | None = None, *, heat_map: bool = True
    ) -> Explanation:
        """Show which labelled images, and which parts of an image, speak for its label.

        Args:
            image: One image, or the answer for one.
            label: The class to explain. By default, the one that the image is given.
            heat_map: Whether to work out where in the image the evidence lies.

        Returns:
            The explanation, which a notebook shows with pictures.
        """
        if self.multi_label:
            return Tagger(self.model).explain(cast(Any, image), label, heat_map)
        return explain_image(self.model, cast(Any, image), label, heat_map)

    def save(self, folder: Place, overwrite: bool = False, *, with_encoders: bool = False) -> None:
        """Write the model into a folder that `load` and the commands open.

        Args:
            folder: Where to write it.
            overwrite: Whether to replace a model that is there already.
            with_encoders: Whether to put the encoders' weights in too, so that it loads without a network.
        """
        self.model.save(folder, overwrite, with_encoders)

    def export(
        self, file: Place, *, int8: bool = False, images: ImageInput | Iterable[ImageInput] | None = None
    ) -> "Agreement":
        """Write the model and its encoders as one ONNX file, and check that file.

        Args:
            file: Where to write it.
            int8: Whether to keep the encoders' weights in 8 bits.
            images: The images to check it on. By default, the labelled ones.

        Returns:
            How well the file's answers agree with this model's.
        """
        from fewshot_gp.api.export.command import export  # torch's exporter is slow to import.
        from fewshot_gp.api.export.taggers import export_tagger

        if self.multi_label:
            return export_tagger(Tagger(self.model), Path(file).expanduser(), int8, images)
        return export(self.model, Path(file).expanduser(), int8, images)

    def _repr_html_(self) -> str | None:
        if self._model is None or self._model.fitted_head is None:
            return None
        return of_classifier(self._model)

    def _learn(self, images: Any, sentences: Any, labels: Any, names: list[str], keeps_images: bool) -> Self:
        if labels is None and not isinstance(sentences, str | os.PathLike | None):
            labels, sentences = sentences, None
        if self.multi_label:
            self._model = self._learn_tags(images, labels, names, sentences, keeps_images).model
            return self
        labelled = images if labels is None else by_label(images, labels)
        before = self._model
        if before is not None and before.is_episodic and not names:
            self._model = with_support(before, labelled, keeps_images)
        else:
            networks = self.options.networks() if before is None else before.networks
            self._model = learn_ensemble(self.options, networks, labelled, names, sentences, before, keeps_images)
        return self

    def _learn_tags(self, images: Any, labels: Any, names: list[str], sentences: Any, keeps_images: bool) -> Tagger:
        before = Tagger(self.model) if keeps_images else None
        known = [] if before is None else before.labels
        listed = TagListing() if images is None and names else given_tagged(images, labels, [*known, *names])
        admit(len(listed.tags) + (0 if before is None else len(before.model.saved.images)))
        screen = self.options.data.screen(None if before is None else before.model.saved.encoding)
        networks = self.options.networks() if self._model is None else self._model.networks
        return learn_tags(self.options, networks, screened_tags(listed, screen, known), names, sentences, before)


def _new_names(classes: Iterable[str], known: list[str]) -> list[str]:
    if isinstance(classes, str):
        raise FewShotError('classes must be a list of names, such as ["cat", "dog"].')
    return [name for name in dict.fromkeys(composed(str(name)) for name in classes) if name not in known]
