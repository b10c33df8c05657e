"""Gradient steps inside an episode, for the baselines that adapt their weights to each support set."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar, TypeVar

import torch
from torch import Tensor
from torch.nn.functional import pad
from typing_extensions import override

from fewshot_gp.models.baselines.episodic.base import EpisodicBaseline
from fewshot_gp.models.baselines.keys import Keys
from fewshot_gp.models.episodic import Outputs
from fewshot_gp.records import Tasks

Weights = Sequence[Tensor]


@dataclass
class InnerKeys(Keys):
    """The settings of a baseline that takes gradient steps on each support set.

    The `keys_class` of an `Adapting` baseline is this class, or a subclass of it.

    Args:
        lr: Adam's learning rate. By default 1e-3, or 1e-4 for pre-trained weights, or 1e-5 for a frozen encoder's head.
        weight_decay: AdamW's weight decay, which applies to matrices and convolution filters.
        average_steps: The most training steps that the tested weights are averaged over. 0 tests the last weights.
        muon_lr: If given, convolution filters are trained by Muon at this learning rate, such as 0.03, and not by Adam.
        inner_steps: The number of gradient steps on each support set.
        inner_lr: The learning rate of those steps. By default 16 divided by the number of features, because a step
            changes the logits more when there are more features.

    Examples:
        >>> InnerKeys(inner_steps=10).inner_steps
        10
    """

    inner_steps: int = 5
    inner_lr: float | None = None


K = TypeVar("K", bound=InnerKeys)


def with_one(features: Tensor) -> Tensor:
    """Append a 1 to each row of `features` [..., D], so that the last row of a weight matrix acts as a bias."""
    return pad(features, (0, 1), value=1.0)


def support_loss(logits: Tensor, labels: Tensor) -> Tensor:
    """Return the mean cross-entropy of each support set, summed over a batch of support sets.

    With a sum, each set's weights get the gradient that they would get if it were alone in the batch.

    Args:
        logits: Scores [..., S, C] for S support images and C classes.
        labels: Class numbers that broadcast to [..., S].

    Returns:
        A scalar.
    """
    label_columns = labels.expand(logits.shape[:-1])[..., None]
    log_likelihoods = logits.log_softmax(-1).gather(-1, label_columns)
    return -log_likelihoods.sum() / labels.shape[-1]


class Adapting(EpisodicBaseline[K]):
    """A method that fits some weights to each support set by gradient steps, in testing as well as in training.

    A subclass defines `adapted`, which usually calls `descend`. Its `keys_class` is `InnerKeys` or a subclass of that.

    Args:
        backbone: The name of the network that embeds the images, such as `conv4`.
        inputs: The size and channels of the images, or the width of a frozen encoder's features.
        **keys: Values for the fields of `keys_class`.

    Attributes:
        keys: This run's settings, which include `inner_steps` and `inner_lr`.

    Examples:
        ```python
        @plugins.register_method
        class FittedHead(plugins.Adapting):
            name = "fitted_head"

            def adapted(self, support, labels, ways):
                start = support.new_zeros(len(support), self.width, ways)
                (head,) = self.descend([start], lambda weights: plugins.support_loss(support @ weights[0], labels))
                return lambda query: query @ head
        ```
    """

    keys_class: ClassVar[type[Keys]] = InnerKeys

    @abstractmethod
    def adapted(self, support: Tensor, labels: Tensor, ways: int) -> Callable[[Tensor], Tensor]:
        """Fit a classifier to each support set of a batch.

        Args:
            support: Features [B, S, D] of B support sets, each with S images of D features.
            labels: Their class numbers, [B, S].
            ways: The number of classes, C.

        Returns:
            A function from the features of M queries an episode, [B, M, D], to their scores, [B, M, C].
        """

    @override
    def scores(self, tasks: Tasks) -> Tensor:
        return self.given(tasks)(tasks.query)[0]

    @override
    def given(self, tasks: Tasks) -> Callable[[Tensor], Outputs]:
        learning = torch.is_grad_enabled()
        # Tests run in inference mode, whose tensors autograd refuses. Clones that are made outside it are accepted.
        with torch.inference_mode(False), torch.set_grad_enabled(learning):
            classify = self.adapted(tasks.support.clone(), tasks.support_labels.clone(), tasks.ways)

        def outputs(query: Tensor) -> Outputs:
            scores = classify(query)
            return scores, scores.softmax(-1), None

        return outputs

    def descend(
        self,
        start: Weights,
        loss: Callable[[Weights], Tensor],
        direction: Callable[[Weights, Weights], Weights] = lambda weights, gradients: gradients,
        pace: float = 1.0,
        second_order: bool = True,
    ) -> Weights:
        """Take `inner_steps` steps of gradient descent, and return the new weights.

        A step is `θ ← θ − pace · inner_lr · direction(θ, ∇loss(θ))`. It works under `torch.no_grad` too. If gradients
        are enabled, the result can be differentiated through all the steps.

        Args:
            start: The tensors to start from. They are not changed.
            loss: A function from such tensors to a scalar.
            direction: A function from the weights and their gradients to the steps to subtract, one for each tensor.
                By default it returns the gradients.
            pace: A factor on the learning rate.
            second_order: Whether training differentiates through the steps' gradients, or treats them as constants.

        Returns:
            One tensor for each of `start`, with the same shape.
        """
        learning = torch.is_grad_enabled()
        rate = pace * (self.keys.inner_lr or 16 / self.head_width())
        weights = start
        for _ in range(self.keys.inner_steps):
            with torch.enable_grad():
                weights = [
                    weight if learning and weight.requires_grad else weight.detach().requires_grad_()
                    for weight in weights
                ]
                gradients = torch.autograd.grad(loss(weights), weights, create_graph=learning and second_order)
            steps = direction(weights, gradients)
            weights = [weight - rate * step for weight, step in zip(weights, steps, strict=True)]
        return weights

    def head_width(self) -> int:
        """Return the number of features that the adapted classifier takes, which sets the default `inner_lr`."""
        return self.width
