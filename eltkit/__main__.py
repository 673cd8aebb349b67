from eltkit.cli import main

main()
