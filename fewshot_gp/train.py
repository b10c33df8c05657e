"""`python -m fewshot_gp.train --config NAME_OR_PATH [--config MORE] [--key value ...]`: fit, then test."""

import sys

from fewshot_gp.runs.cli import FewShotCLI
from fewshot_gp.runs.console import command
from fewshot_gp.runs.lifecycle import run


def main(args: list[str] | None = None) -> None:
    with command():
        print(run(FewShotCLI(sys.argv[1:] if args is None else args)))


if __name__ == "__main__":
    main()
