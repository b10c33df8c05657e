"""Starting an episodic method's network from that of a saved model."""

from fewshot_gp.errors import FewShotError, brief
from fewshot_gp.models.episodic import EpisodicPredictor
from fewshot_gp.saved import SavedModel, model_folder


def copy_backbone(folder: str, into: EpisodicPredictor) -> None:
    """Copy a saved model's network, and the names of the classes that it was trained on, into a new predictor.

    Args:
        folder: The saved model of any episodic method, or its run's folder.
        into: The predictor to change. All else that it learns, such as its kernel, stays as it is.

    Raises:
        FewShotError: If the model has no network of the same architecture.
    """
    model = SavedModel.load(model_folder(folder))
    source = model.predictor
    if not isinstance(source, EpisodicPredictor):
        raise FewShotError(
            f"model.initial_model must be a model that was trained with a backbone, but {folder} is a {model.method}."
        )
    if source.backbone_name != into.backbone_name:
        raise FewShotError(
            f"The initial model in {folder} has the backbone {source.backbone_name}, but this run has "
            f"{into.backbone_name}. Give --backbone {source.backbone_name}."
        )
    try:
        into.backbone.load_state_dict(source.backbone.state_dict())
    except RuntimeError as error:
        raise FewShotError(
            f"The network of the initial model in {folder} does not fit this run's images. {brief(error, 300)}"
        ) from error
    into.trained_classes = list(source.trained_classes)
