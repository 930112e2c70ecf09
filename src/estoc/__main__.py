from estoc.cli import main

main()
