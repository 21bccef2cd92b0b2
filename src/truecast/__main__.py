from truecast.cli import main

main()
