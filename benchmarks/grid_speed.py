"""What a local grid of 12 runs costs beyond fitting, testing and encoding. It needs a quiet machine.

    python benchmarks/grid_speed.py [--config gp_eurosat.yaml] [--data.root DATA] [--data.encoders "[clip_rn50]"]

The cache is filled first, so nothing is encoded while the clock runs. Other arguments go to every run.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

from common import Targets, seconds


def run(module: str, *args: object) -> None:
    done = subprocess.run([sys.executable, "-m", f"fewshot_gp.{module}", *map(str, args)], capture_output=True)
    if done.returncode:
        raise SystemExit(done.stderr.decode())


def overhead(out: Path, module: str, *args: object) -> float:
    """Seconds a run, of the command that fills `out`."""
    total = seconds(lambda: run(module, *args))
    runs = [json.loads(file.read_text()) for file in out.rglob("metrics.json")]
    work = sum(metrics["fit_seconds"] + metrics["test_seconds"] for metrics in runs)
    print(f"{module}: {len(runs)} in {total:.1f} s, of which {work:.1f} s are fitting and testing")
    return (total - work) / len(runs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--config", default="gp_eurosat.yaml")
    (args, keys), targets = parser.parse_known_args(), Targets()
    with tempfile.TemporaryDirectory() as folder:
        grid, one, many = (Path(folder, name) for name in ("grid.yaml", "one", "many"))
        grid.write_text(json.dumps({"configs": args.config, "shots": [1, 2, 4, 8], "seeds": [0, 1, 2]}))
        for seed in range(3):
            run("prepare", "--config", args.config, *keys, "--data.shots", 8, "--seed", seed)
        alone = overhead(one, "train", "--config", args.config, *keys, "--data.shots", 4, "--output_dir", one)
        shared = overhead(many, "grid", grid, "--out", many, *keys)
    print(f"Beyond that, a run alone takes {alone:.1f} s, which is {alone / shared:.1f} times as long as in the grid.")
    print(f"Each run after the first adds {(12 * shared - alone) / 11:.1f} s.")
    targets.check("seconds a run in the grid, its start and its report included", shared, at_most=2)
    targets.finish()


if __name__ == "__main__":
    main()
