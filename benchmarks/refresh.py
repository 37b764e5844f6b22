"""Run the scripts that a page of the manual names, and put in what they print.

A page has `<!-- python SCRIPT ARGUMENTS -->` above such a part, and `<!-- end -->` below it. DATA
among the arguments stands for the data folder. A script that fails leaves its part as it was.

Each part is written as soon as it is there. After an interruption, the same command goes on with
the parts that this code has not yet made on this processor.
"""

import argparse
import hashlib
import os
import platform
import re
import shlex
import subprocess
import sys
from pathlib import Path

import torch

ROOT = Path(__file__).resolve().parent.parent
PART = re.compile(r"<!-- (\S*python \S+\.py[^\n]*) -->\n.*?<!-- end -->", re.DOTALL)
#: The exit status of a script that this machine cannot run, which is no failure.
NOT_HERE = 77
CODE = (".py", ".c", ".h")


def run(line, data):
    python, *arguments = (str(data) if word == "DATA" else word for word in shlex.split(line))
    return subprocess.run(
        [sys.executable if python == "python" else python, *arguments],
        cwd=ROOT,
        env=os.environ | {"PYTHONPATH": str(ROOT / "src")},
        stdout=subprocess.PIPE,
        text=True,
    )


def processor():
    """Such as "2 cores of AMD EPYC, with AVX2"."""
    name = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text("utf-8"))
    vectors = torch.backends.cpu.get_cpu_capability()
    cores = len(os.sched_getaffinity(0))
    return f"{cores} cores of {name[1] if name else platform.machine()}, with {vectors}"


def version():
    """A hash of the code that makes the figures, and of the processor."""
    folders = ("src", "benchmarks", "examples")
    paths = sorted(p for name in folders for p in (ROOT / name).rglob("*") if p.suffix in CODE)
    return hashlib.sha256(
        b"".join([processor().encode(), *map(Path.read_bytes, paths)])
    ).hexdigest()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("page", type=Path)
    parser.add_argument("data", type=Path)
    parser.add_argument("only", nargs="*", help="names of scripts, without .py, to run in any case")
    parser.add_argument("--journal", type=Path, default=ROOT / "build" / "figures.txt")
    options = parser.parse_args()
    lines = PART.findall(options.page.read_text("utf-8"))
    names = {line: Path(line.split()[1]).stem for line in lines}
    if unknown := set(options.only) - set(names.values()):
        parser.error(f"{options.page} names no {', '.join(sorted(unknown))}")
    if not options.data.is_dir():
        parser.error(f"{options.data} is no folder. docs/benchmarks.md says what it must hold")
    failed, current = [], version()
    options.journal.parent.mkdir(exist_ok=True)
    options.journal.touch()
    for line in (line for line in lines if names[line] in (options.only or names.values())):
        entry = f"{current} {line}\n"
        is_made = entry in options.journal.read_text("utf-8") and not options.only
        print(line, "(made already)" * is_made, flush=True)
        if is_made:
            continue
        if (done := run(line, options.data.resolve())).returncode:
            failed += [names[line]] * (done.returncode != NOT_HERE)
            continue
        page = options.page.read_text("utf-8")
        old = next(part[0] for part in PART.finditer(page) if part[1] == line)
        where = f"\n\n*On {processor()}.*" if " benchmarks/" in line else ""
        new = f"<!-- {line} -->\n\n{done.stdout.strip()}{where}\n\n<!-- end -->"
        (beside := options.page.with_suffix(".part")).write_text(page.replace(old, new), "utf-8")
        beside.replace(options.page)
        with options.journal.open("a", encoding="utf-8") as journal:
            journal.write(entry)
    if failed:
        raise SystemExit(f"Left as they were: {', '.join(failed)}.")


if __name__ == "__main__":
    main()
