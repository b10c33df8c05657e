"""A classifier's frozen encoders, of which no more is loaded than its work needs."""

import logging
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import torch

from fewshot_gp._util.files import read_versioned, value_digest, write_json
from fewshot_gp.data.features.encoding import CachedEncoder
from fewshot_gp.encoders.frozen import FrozenEncoder
from fewshot_gp.encoders.registry import load_encoder
from fewshot_gp.encoders.settings import EncodingSettings
from fewshot_gp.errors import FewShotError, brief
from fewshot_gp.records import EncoderRecord

log = logging.getLogger(__name__)

FORMAT_VERSION = 1


class Signature(NamedTuple):
    """All that it takes to find an encoder's rows in the cache. The fields are `FrozenEncoder`'s."""

    fingerprint: str
    side: int | None


class Networks:
    """The encoders called `names`. With `check`, they must pass as a saved model's own whenever they are loaded.

    The cache remembers the signature of each name and weights, so images that it holds need no network at all.

    Attributes:
        records: The encoders' names and digests: as loaded or, until then, as the saved model has them.
    """

    def __init__(
        self,
        names: Sequence[str],
        cache_dir: Path,
        records: Sequence[EncoderRecord] = (),
        check: Callable[[Sequence[EncoderRecord]], None] | None = None,
    ) -> None:
        self.names, self.cache_dir, self.records, self._check = list(names), cache_dir, list(records), check
        self._loaded: list[FrozenEncoder] = []
        self._has_text = False

    def load(self, text: bool = False) -> list[FrozenEncoder]:
        """Their image towers, or with `text` the whole networks."""
        if not self._loaded or (text and not self._has_text):
            remedy = ", as --encoders, or encoders= in Python" if self._check else ", or choose other encoders"
            loaded = [load_encoder(name, self.cache_dir, remedy=remedy, text=text) for name in self.names]
            records = [EncoderRecord(name, x.weights_digest) for name, x in zip(self.names, loaded, strict=True)]
            if self._check is not None:
                self._check(records)
            self._loaded, self._has_text, self.records = loaded, text, records
        return self._loaded

    def cached_encoders(
        self, device: torch.device, batch_size: int, settings: EncodingSettings, text: bool = False
    ) -> list[CachedEncoder]:
        """Those of `load`, ready to encode."""
        options = self.cache_dir, device, batch_size, torch.get_num_threads(), settings
        return [CachedEncoder(name, x, *options) for name, x in zip(self.names, self.load(text), strict=True)]

    def signatures(self) -> list[Signature]:
        """From the cache, if it remembers them all and the networks are not at hand."""
        if not self._loaded and [record.name for record in self.records] == self.names:
            remembered = [self._recall(record) for record in self.records]
            if None not in remembered:
                return [signature for signature in remembered if signature]
        return [Signature(encoder.fingerprint, encoder.side) for encoder in self.load()]

    def remember(self) -> None:
        """Write down the signatures of networks that have been loaded."""
        if not self._loaded:
            return
        for record, signature in zip(self.records, self.signatures(), strict=True):
            if self._recall(record) != signature:
                write_json(self._file(record), {"format_version": FORMAT_VERSION, **signature._asdict()})

    def _recall(self, record: EncoderRecord) -> Signature | None:
        try:
            content = read_versioned(self._file(record), FORMAT_VERSION)
            return Signature(str(content["fingerprint"]), content["side"] and int(content["side"]))
        except (FileNotFoundError, NotADirectoryError):
            return None
        except (FewShotError, OSError, KeyError, TypeError, ValueError) as error:
            log.warning(f"The cache file {self._file(record)} cannot be read ({brief(error)}), and was not used.")
            return None

    def _file(self, record: EncoderRecord) -> Path:
        name = value_digest([record.name, record.weights_sha256])[:32]
        return self.cache_dir / f"encoders-v{FORMAT_VERSION}" / f"{name}.json"
