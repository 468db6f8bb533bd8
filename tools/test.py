"""The same as `weedet test`."""

import sys

from weedet_mm.cli import main

if __name__ == "__main__":
    sys.exit(main(["test", *sys.argv[1:]]))
