"""Runs the command line as `python -m clickscore`."""

from clickscore.cli import main

if __name__ == "__main__":
    main()
