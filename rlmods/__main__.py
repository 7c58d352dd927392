from rlmods.cli import main

main()
