"""Running a frozen text tower on prompts whose first words are free vectors."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from fewshot_gp.encoders.frozen import FrozenEncoder
from fewshot_gp.errors import FewShotError


class SoftPrompts:
    """It replaces what the table of words returns, and so works with open_clip's own towers and with transformers'."""

    def __init__(self, encoder: FrozenEncoder) -> None:
        assert encoder.text_features is not None
        assert encoder.tokenize is not None
        self.encode, self.tokenize = encoder.text_features, encoder.tokenize
        tables = (module for module in encoder.network.modules() if isinstance(module, nn.Embedding))
        self.words = max(tables, key=lambda table: table.num_embeddings)
        self.width = self.words.embedding_dim
        one, other, two = self.tokenize(["a", "b", "a a"])
        self.first, self.padding = int((one != other).int().argmax()), one[-1]
        if self._length(two) != self._length(one) + 1 or two[self.first + 1] != one[self.first]:
            raise FewShotError("This tokenizer does not give one token for the word 'a', so prompts cannot be learnt.")

    def _length(self, tokens: Tensor) -> Tensor:
        return (tokens != self.padding).sum(-1)

    def room(self, endings: Sequence[str]) -> int:
        """How many vectors fit before the longest of `endings`."""
        tokens = self.tokenize(endings)
        return tokens.shape[1] - int(self._length(tokens).max()) - 1  # The end's token may be the padding's.

    def __call__(self, context: Tensor, endings: Sequence[str]) -> Tensor:
        """The embeddings [N, D] of `context` [M, width] followed by each of N `endings`."""

        def replace(module: nn.Module, tokens: object, words: Tensor) -> Tensor:
            vectors = context.to(words).expand(len(words), -1, -1)
            return torch.cat([words[:, : self.first], vectors, words[:, self.first + len(context) :]], 1)

        with self.words.register_forward_hook(replace):
            return self.encode(["a " * len(context) + ending for ending in endings])
