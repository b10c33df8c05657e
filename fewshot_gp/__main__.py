from fewshot_gp.cli import main

main()
