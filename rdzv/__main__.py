from rdzv.cli import main

main()
