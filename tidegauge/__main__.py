from tidegauge.cli import main

main()
