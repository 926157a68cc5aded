import contextlib
import io
import sys

from rl4text.cli import main
from rl4text.parallel import ranks

_SHARED_OUT = ("demo", "train", "eval")
"""Under torchrun, any other command runs on the first rank alone."""

if __name__ == "__main__":
    if ranks.is_first():
        sys.exit(main())
    if sys.argv[1:] and sys.argv[1] in _SHARED_OUT:
        with contextlib.redirect_stdout(io.StringIO()):
            sys.exit(main())
