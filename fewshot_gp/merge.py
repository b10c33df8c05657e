"""`python -m fewshot_gp.merge` runs the command `fewshot-gp merge`."""

from fewshot_gp.cli.merge import main

if __name__ == "__main__":
    main()
