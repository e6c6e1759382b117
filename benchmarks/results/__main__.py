"""`python -m benchmarks.results`."""

import argparse
from pathlib import Path

from benchmarks.results import write

parser = argparse.ArgumentParser(description="Write the manual's page of results.")
parser.add_argument("--docs", type=Path, default=Path(__file__).parents[2] / "docs")
parser.add_argument("--quick", action="store_true", help="few, short runs, to try the code")
options = parser.parse_args()
write(options.docs, options.quick)
