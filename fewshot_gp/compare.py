"""`python -m fewshot_gp.compare` runs the command `fewshot-gp compare`."""

from fewshot_gp.cli.compare import main

if __name__ == "__main__":
    main()
