from aria_tiny_lab.cli import main

main()
