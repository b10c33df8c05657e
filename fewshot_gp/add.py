"""`python -m fewshot_gp.add` runs the command `fewshot-gp add`."""

from fewshot_gp.cli.add import main

if __name__ == "__main__":
    main()
