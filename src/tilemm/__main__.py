from tilemm.cli.main import main

main()
