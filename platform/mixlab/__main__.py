from mixlab.cli.main import main

main()
