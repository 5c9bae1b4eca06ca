"""How long `check` takes: on a corpus beside `ast.parse`, on one clean file, and as its input grows.

python benchmarks/check_speed.py CORPUS [--jobs N] [--torchfix PROGRAM --part FOLDER]
"""

from __future__ import annotations

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

PARSE_ALL = """
import ast, gc, multiprocessing, pathlib, sys, warnings
def parse(path):
    try:
        ast.parse(path.read_bytes())
    except SyntaxError:
        pass
gc.disable()
warnings.simplefilter("ignore")
with multiprocessing.get_context("fork").Pool(int(sys.argv[2])) as pool:
    pool.map(parse, sorted(pathlib.Path(sys.argv[1]).rglob("*.py")), chunksize=16)
"""
STEP = """\
    out{n} = model(x + out{before})
    term{n} = F.mse_loss(out{n}, y)
    if verbose:
        print(term{n}.item())
    loss = loss + term{n}
"""


def training_function(terms: int) -> str:
    head = "import torch.nn.functional as F\n\n\ndef step(model, optimizer, x, y, verbose):\n    loss = out0 = 0\n"
    body = "".join(STEP.format(n=n, before=n - 1) for n in range(1, terms + 1))
    return head + body + "    optimizer.zero_grad()\n    loss.backward()\n    optimizer.step()\n"


def measure(*command: object) -> tuple[float, float]:
    """Seconds, and the peak megabytes of the largest process."""
    start = time.perf_counter()
    process = subprocess.Popen(list(map(str, command)), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if os.waitstatus_to_exitcode(status) not in (0, 1):
        sys.exit(f"{' '.join(map(str, command))[:200]} failed")
    return time.perf_counter() - start, usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)


def check(path: Path, jobs: int) -> tuple[float, float]:
    return measure(sys.executable, "-m", "autograd_fix", "check", "--jobs", jobs, path)


def median_seconds(path: Path, runs: int = 3) -> float:
    return statistics.median(check(path, 1)[0] for _ in range(runs))


def report_growth(folder: Path) -> None:
    def write(name: str, terms: int) -> Path:
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(training_function(terms))
        return path

    start_up = median_seconds(write("one/train.py", 5), runs=15)
    print(f"one clean file: {start_up:.2f} s")
    short, long = (median_seconds(write(f"long{terms}/train.py", terms)) - start_up for terms in (600, 6000))
    print(f"a function ten times as long: {long / short:.1f} times the time ({short:.2f} s, {long:.2f} s)")
    for count in (200, 2000):
        for index in range(count):
            write(f"many{count}/project{index}/train.py", 5)
    few, many = (median_seconds(folder / f"many{count}") - start_up for count in (200, 2000))
    print(f"ten times the files: {many / few:.1f} times the time ({few:.2f} s, {many:.2f} s)")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    parser.add_argument("--torchfix", help="the torchfix program, to run beside check on --part")
    parser.add_argument("--part", type=Path)
    options = parser.parse_args()
    parsing, _ = measure(sys.executable, "-c", PARSE_ALL, options.corpus, options.jobs)
    checking, megabytes = check(options.corpus, options.jobs)
    print(
        f"corpus: check {checking:.1f} s, ast.parse {parsing:.1f} s, {checking / parsing:.2f} times, {megabytes:.0f} MB"
    )
    if options.torchfix:
        theirs, _ = measure(options.torchfix, "--jobs", options.jobs, options.part)
        ours, _ = check(options.part, options.jobs)
        print(f"{options.part.name}: check {ours:.1f} s, torchfix {theirs:.1f} s, {theirs / ours:.0f} times faster")
    with tempfile.TemporaryDirectory() as folder:
        report_growth(Path(folder))


if __name__ == "__main__":
    main()
