"""Starting a command that takes a run's arguments."""

import os
import sys
from typing import Literal


def launch(name: Literal["train", "prepare"], args: list[str] | None) -> None:
    # Huge pages spare a CPU most page faults on large tensors. torch reads this once, so it is imported after.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    from fewshot_gp.runs import lifecycle
    from fewshot_gp.runs.cli import FewShotCLI
    from fewshot_gp.runs.console import command

    with command():
        cli = FewShotCLI(sys.argv[1:] if args is None else args, name)
        stage = lifecycle.fetch if cli.config.download_only else lifecycle.run if name == "train" else lifecycle.prepare
        if closing := stage(cli):
            print(closing)
