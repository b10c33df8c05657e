"""`python -m fewshot_gp.train --config NAME_OR_PATH [--config MORE] [--key value ...]`: fit, then test."""

import os
import sys


def main(args: list[str] | None = None) -> None:
    # Huge pages spare a CPU most page faults on large tensors. torch reads this once, so it is imported after.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    from fewshot_gp.runs.cli import FewShotCLI
    from fewshot_gp.runs.console import command
    from fewshot_gp.runs.lifecycle import run

    with command():
        print(run(FewShotCLI(sys.argv[1:] if args is None else args)))


if __name__ == "__main__":
    main()
