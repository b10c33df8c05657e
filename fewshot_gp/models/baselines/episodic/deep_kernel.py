"""The base class of the episodic baselines that put a Gaussian process (GP) on a network's features."""

import math
from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar, TypeVar

import torch
from torch import Tensor, nn
from typing_extensions import override

from fewshot_gp._util.discovery import find
from fewshot_gp.gp.deep_kernels import BASE_KERNELS
from fewshot_gp.models.baselines.episodic.base import EpisodicBaseline
from fewshot_gp.models.baselines.keys import Keys
from fewshot_gp.models.episodic import Outputs
from fewshot_gp.records import Tasks


@dataclass
class KernelKeys(Keys):
    """The settings of a Gaussian process on a network's features.

    The `keys_class` of a `DeepKernelBaseline` is this class, or a subclass of it.

    Args:
        lr: Adam's learning rate. By default 1e-3, or 1e-4 for pre-trained weights, or 1e-5 for a frozen encoder's head.
        weight_decay: AdamW's weight decay, which applies to matrices and convolution filters.
        average_steps: The most training steps that the tested weights are averaged over. 0 tests the last weights.
        muon_lr: If given, convolution filters are trained by Muon at this learning rate, such as 0.03, and not by Adam.
        kernel: The base kernel: cosine, linear, rbf, laplacian, matern, polynomial, or a plugin's.
        scale: The initial value of the learnt factor that multiplies the kernel.
        batch_norm: Whether the features are batch-normalised.

    Examples:
        >>> KernelKeys(kernel="rbf").scale
        1.0
    """

    kernel: str = "cosine"
    scale: float = 1.0
    batch_norm: bool | None = False

    def __post_init__(self) -> None:
        super().__post_init__()
        find("kernel", self.kernel, BASE_KERNELS)


K = TypeVar("K", bound=KernelKeys)


class DeepKernelBaseline(EpisodicBaseline[K]):
    """A method that classifies with a Gaussian process on the backbone's features, and reports a variance.

    The kernel is `k(x, x') = s · base(g(x), g(x'))`, where `g` is the backbone and `s` is one learnt scale for all
    classes. A subclass defines `condition`. Its `keys_class` is `KernelKeys` or a subclass of that.

    Args:
        backbone: The name of the network that embeds the images, such as `conv4`.
        inputs: The size and channels of the images, or the width of a frozen encoder's features.
        **keys: Values for the fields of `keys_class`.

    Attributes:
        base: The base kernel.
        log_scale: The logarithm of `s`.
        norm: The batch norm of the features, or the identity.

    Examples:
        ```python
        @plugins.register_method
        class LabelRegression(plugins.DeepKernelBaseline):
            name = "label_regression"

            def condition(self, kernel, tasks):
                noisy = kernel + 0.1 * torch.eye(kernel.shape[-1]).to(kernel)

                def predict(cross, prior_variance):
                    weights = torch.linalg.solve(noisy, cross)
                    scores = (tasks.support_targets() @ weights).mT
                    return scores, scores.softmax(-1), prior_variance - (cross * weights).sum(1)

                return predict
        ```
    """

    keys_class: ClassVar[type[Keys]] = KernelKeys
    has_variance = True

    @override
    def build(self) -> None:
        self.base = BASE_KERNELS[self.keys.kernel]()
        self.log_scale = nn.Parameter(torch.tensor(math.log(self.keys.scale)))
        self.norm = nn.BatchNorm1d(self.width) if self.keys.batch_norm else nn.Identity()

    @abstractmethod
    def condition(self, kernel: Tensor, tasks: Tasks) -> Callable[[Tensor, Tensor], Outputs]:
        """Condition the Gaussian process on each support set, and return a function that predicts queries.

        For M queries an episode, that function takes the kernel between support images and queries, [B, S, M], and
        each query's kernel with itself, [B, M].

        Args:
            kernel: The kernel matrices [B, S, S] of B support sets of S images.
            tasks: The episodes, which hold the support labels and the number of classes, C.

        Returns:
            A function that returns scores [B, M, C], uncalibrated probabilities [B, M, C] and variances [B, M].
        """

    @override
    def embed(self, inputs: Tensor) -> Tensor:
        return self.norm(super().embed(inputs))

    def gram(self, features: Tensor) -> Tensor:
        """Compute the scaled kernel between all pairs of images.

        Args:
            features: The D features of N images, [..., N, D].

        Returns:
            The kernel matrix, [..., N, N].
        """
        return self.log_scale.exp() * self.base.gram(features)

    @override
    def given(self, tasks: Tasks) -> Callable[[Tensor], Outputs]:
        predict = self.condition(self.gram(tasks.support), tasks)

        def outputs(query: Tensor) -> Outputs:
            _, cross, prior_variance = self.base.blocks(tasks.support, query)
            return predict(self.log_scale.exp() * cross, self.log_scale.exp() * prior_variance)

        return outputs

    @override
    def raw_outputs(self, tasks: Tasks) -> Outputs:
        return self.given(tasks)(tasks.query)

    @override
    def scores(self, tasks: Tasks) -> Tensor:
        return self.raw_outputs(tasks)[0]
