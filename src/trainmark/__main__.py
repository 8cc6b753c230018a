from trainmark.cli.main import main

main()
