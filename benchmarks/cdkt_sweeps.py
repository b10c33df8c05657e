"""How the number of mean-field sweeps changes a saved CDKT model's accuracy on validation episodes.

python benchmarks/cdkt_sweeps.py MODEL [--root data] [--dataset mini_imagenet]
"""

import argparse
from pathlib import Path

import common  # noqa: F401  (sets torch's allocator up)
import torch

from fewshot_gp import EpisodicDataModule
from fewshot_gp.data.episodic.samplers import EpisodeShape
from fewshot_gp.methods.episodic_data import EpisodeNeeds
from fewshot_gp.saved import SavedModel, model_folder

SHOTS = (1, 5, 20)
SWEEPS = (1, 2, 5, 30)
EPISODES = 200


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("--root", default="data", help="The folder that holds the data sets.")
    parser.add_argument("--dataset", default="mini_imagenet")
    args = parser.parse_args()
    gp = SavedModel.load(model_folder(args.model)).predictor
    data = EpisodicDataModule(args.dataset, root=args.root, shots=max(SHOTS), val_episodes=EPISODES)
    data.load(EpisodeNeeds(trains=False, image_format=gp.inputs))
    features = torch.zeros(len(data.stores.arrays["val"]), gp.width)
    for rows, pixels in data.evaluation_inputs("val"):
        features[rows] = gp.embed(pixels)

    # Fewer shots take the first support images of each class, so that every cell has the same queries.
    episodes = torch.from_numpy(data.samplers["val"].rows(range(EPISODES)))
    ways = data.shape.ways
    support, queries = episodes.tensor_split([ways * max(SHOTS)], 1)
    print(f"| Shots | {' | '.join(f'{sweeps} sweeps' for sweeps in SWEEPS)} |")
    for shots in SHOTS:
        shape = EpisodeShape(ways, shots, data.shape.queries)
        rows = torch.cat([support.unflatten(1, (ways, -1))[..., :shots].flatten(1), queries], 1)
        cells = []
        for sweeps in SWEEPS:
            is_right = []
            for batch in rows.split(20):
                tasks, labels = shape.split(features[batch])
                means, _ = gp.latents(tasks, sweeps)
                is_right.append(means.argmax(-1) == labels)
            cells.append(f"{100 * torch.cat(is_right).double().mean():.1f}")
        print(f"| {shots} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
