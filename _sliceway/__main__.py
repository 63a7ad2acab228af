"""`python -m _sliceway MODULE [ARGUMENT ...]` runs that module as a program."""

import runpy
import sys

del sys.argv[0]
runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
