from loomtune.service.cli import main

main()
