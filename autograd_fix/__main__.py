import os
import sys

if __name__ == "__main__":
    # `python -m` puts the working folder first, where a project's own `tokenize.py` or `random.py` would be run.
    if sys.path[0] in ("", os.getcwd()):
        del sys.path[0]

    from autograd_fix.cli import main

    main()
