"""Skipping tests whose pre-trained weights cannot be had."""

import pytest
from huggingface_hub import hf_hub_download
from huggingface_hub.errors import EntryNotFoundError, HfHubHTTPError


def require_hub(repository, file="config.json"):
    try:
        hf_hub_download(repository, file)
    except (EntryNotFoundError, HfHubHTTPError, OSError) as error:
        pytest.skip(f"{repository} cannot be had from the hub: {type(error).__name__}")
