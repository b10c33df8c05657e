"""ProtoNet: Snell, Swersky and Zemel, "Prototypical Networks for Few-shot Learning" (2017)."""

from torch import Tensor
from torch.nn.functional import cross_entropy

from fewshot_gp.images import ImageFormat
from fewshot_gp.methods.episodic import EpisodicMethod
from fewshot_gp.predictors.episodic import Tasks
from fewshot_gp.predictors.protonet import PrototypePredictor


class ProtoNet(EpisodicMethod[PrototypePredictor]):
    """A softmax over squared distances to the classes' mean features.

    Args:
        lr: Adam's learning rate.
    """

    name = "protonet"

    def __init__(self, backbone: str, image_format: ImageFormat, lr: float = 1e-3) -> None:
        super().__init__(PrototypePredictor(backbone, image_format), lr)

    def loss(self, tasks: Tasks, query_labels: Tensor) -> Tensor:
        return cross_entropy(self.predictor.scores(tasks).flatten(0, 1), query_labels.flatten())
