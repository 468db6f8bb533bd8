"""The same as `weedet train`."""

import sys

from weedet_mm.cli import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
