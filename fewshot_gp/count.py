"""`python -m fewshot_gp.count` runs the command `fewshot-gp count`."""

from fewshot_gp.cli.count import main

if __name__ == "__main__":
    main()
