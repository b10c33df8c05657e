"""`python -m fewshot_gp.serve` runs the command `fewshot-gp serve`."""

from fewshot_gp.cli.serve import main

if __name__ == "__main__":
    main()
