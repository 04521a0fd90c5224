"""Run one comodal command in two processes at once, each with its own output.

python benchmarks/run_twice.py fit a=a.npy b=b.npy
"""

import subprocess
import sys

if __name__ == "__main__":
    command = [sys.executable, "-m", "comodal", *sys.argv[1:]]
    processes = [subprocess.Popen([*command, "-o", output]) for output in ("first", "second")]
    sys.exit(max(abs(process.wait()) for process in processes))
