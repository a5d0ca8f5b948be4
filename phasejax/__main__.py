"""`python -m phasejax`, for machines where the package is on the path but not installed."""

import sys

from phasejax.cli import main

if __name__ == "__main__":
    sys.exit(main())
