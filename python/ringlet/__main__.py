"""`python -m ringlet`."""

import sys

from ringlet._cli import main

if __name__ == "__main__":
    sys.exit(main())
