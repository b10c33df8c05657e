"""ProtoNet: Snell, Swersky and Zemel, "Prototypical Networks for Few-shot Learning" (2017)."""

from torch import Tensor
from torch.nn.functional import cross_entropy

from fewshot_gp.encoders.backbones import InputFormat
from fewshot_gp.methods.episodic import AVERAGE_STEPS, EpisodicMethod
from fewshot_gp.predictors.episodic import Tasks
from fewshot_gp.predictors.protonet import PrototypePredictor


class ProtoNet(EpisodicMethod[PrototypePredictor]):
    """A softmax over squared distances to the classes' mean features.

    Args:
        lr: Adam's learning rate: 1e-3; 1e-4 for pre-trained weights; 1e-5 for a frozen encoder's head.
        weight_decay: AdamW's, on matrices and filters.
        average_steps: The most steps that the tested weights are averaged over. 0 tests the last step's own.
    """

    name = "protonet"

    def __init__(
        self,
        backbone: str = "conv4",
        lr: float | None = None,
        weight_decay: float = 0.0,
        average_steps: int = AVERAGE_STEPS,
    ) -> None:
        super().__init__(backbone, lr, weight_decay, average_steps)

    def build_predictor(self, inputs: InputFormat) -> PrototypePredictor:
        return PrototypePredictor(self.backbone, inputs)

    def loss(self, tasks: Tasks, query_labels: Tensor) -> Tensor:
        return cross_entropy(self.predictor.scores(tasks).flatten(0, 1), query_labels.flatten())
