"""Wall time and peak memory of the whole `dubito fit` on concrete, start-up included."""

import argparse
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from uci_data import table_path

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("data", type=Path, help="the folder that holds uci/")
table = table_path(parser.parse_args().data, "concrete")

seconds = []
with tempfile.TemporaryDirectory() as folder:
    for _ in range(5):
        started = time.perf_counter()
        command = ["fit", table, "--target", "compressive_strength", "--out", Path(folder, "model")]
        subprocess.run([sys.executable, "-m", "dubito", *command], check=True, capture_output=True)
        seconds.append(time.perf_counter() - started)
megabytes = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1024
print(
    f"Median {statistics.median(seconds):.1f} s ({min(seconds):.1f} to {max(seconds):.1f}), "
    f"peak {megabytes:.0f} MiB."
)
