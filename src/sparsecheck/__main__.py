from sparsecheck.cli.app import main

main()
