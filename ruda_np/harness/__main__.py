"""`lm-eval run`, with this backend on the CPU as its default. The harness loads no plugins."""

import sys

from lm_eval.__main__ import cli_evaluate

if __name__ == "__main__":
    # Of a flag that is given twice, the last counts.
    sys.argv[1:1] = ["run", "--model", "ruda-np", "--device", "cpu"]
    cli_evaluate()
