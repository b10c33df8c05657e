"""Finding the frozen encoders of a saved model, and saving a model together with them."""

import os
from dataclasses import replace
from pathlib import Path

from fewshot_gp._util.files import Place
from fewshot_gp.api.options import ImageOptions
from fewshot_gp.encoders.bundle import bundled_names, write_bundle
from fewshot_gp.encoders.registry import with_taps
from fewshot_gp.features.networks import Networks
from fewshot_gp.saved import SavedModel, model_folder, require_room


def networks_of(saved: SavedModel, folder: Path, options: ImageOptions, lazy: bool) -> Networks:
    """Return a saved model's encoders.

    Args:
        saved: The model.
        folder: Where it lies, which may hold copies of them.
        options: If they name encoders, those say where the model's own now lie.
        lazy: Whether to load them only when they are first used.
    """
    options.data.reading.resolve(options.device, saved.encoding)  # It refuses options that the model cannot take.
    own_names = [encoder.name for encoder in saved.encoders]
    names = with_taps(list(options.encoders), own_names) if options.encoders else own_names
    networks = Networks(
        names,
        options.data.cache_dir,
        remedy=", as --encoders, or encoders= in Python",
        expected=saved.encoders,
        adapt=getattr(saved.predictor, "adapted_encoder", None),
        plain_gelu=saved.encoding.plain_gelu,
        copies=bundled_names(folder, names),
    )
    if names != own_names:
        networks.load()  # This checks that they are the model's own.
    if not lazy or names != own_names:
        for encoder in networks.only(saved.used_encoders).load():
            encoder.network.to(options.device)
    return networks


def save_model(saved: SavedModel, networks: Networks, folder: Place, overwrite: bool, with_encoders: bool) -> None:
    """Write a model into a folder.

    Args:
        saved: The model.
        networks: Its encoders, whose present names it is to have.
        folder: Where to write it.
        overwrite: Whether to replace a model that is there already.
        with_encoders: Whether to put the encoders' weights in too.
    """
    if with_encoders:
        require_room(folder, overwrite)
        whole = networks.unchanged().load(text=True)
        write_bundle(model_folder(folder), dict(zip(networks.names, networks.sources(), strict=True)), whole)
    replace(saved, encoders=networks.records).save(os.fspath(folder), overwrite)
