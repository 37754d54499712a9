"""Runs the command line, for `python -m tracestore`."""

from tracestore.cli.main import main

if __name__ == "__main__":
    main()
