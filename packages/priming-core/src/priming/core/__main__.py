"""`python -m priming.core`, which is how torchrun starts the command line."""

from priming.core.cli import main

main()
