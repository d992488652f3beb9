"""`python -m torch_tile.backend FILE` plans and compiles the graph that an internal error saved."""

import argparse
import pickle
from pathlib import Path

parser = argparse.ArgumentParser(prog="python -m torch_tile.backend", description=__doc__)
parser.add_argument("file", type=Path, help="a pickle, which can run code: use only one that you trust")
pickle.loads(parser.parse_args().file.read_bytes()).build().compile()
print("The graph compiled without an error.")
