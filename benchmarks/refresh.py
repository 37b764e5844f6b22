"""Run the scripts that a page of the manual names, and put in what they print.

A page has `<!-- python SCRIPT ARGUMENTS -->` above such a part, and `<!-- end -->` below it. DATA
among the arguments stands for the data folder. A script that fails leaves its part as it was.

Each part is written as soon as it is there, and a journal notes the code and the processor that
made it. So after an interruption, the same command makes only the parts that are out of date.
"""

import argparse
import functools
import hashlib
import os
import platform
import queue
import re
import shlex
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

ROOT = Path(__file__).resolve().parent.parent
PART = re.compile(r"<!-- (\S*python \S+\.py[^\n]*) -->\n.*?<!-- end -->", re.DOTALL)
#: The exit status of a script that this machine cannot run, which is no failure.
NOT_HERE = 77
CODE = (".py", ".c", ".h")
#: These scripts measure speed or use all cores, and so run alone. Others get one core each.
ALONE = {
    *("boosting", "command", "fit_time", "gpu", "ivon_speed", "laplace_speed", "methods", "nuts"),
    *("optimisation", "pretrained", "scaling", "serving", "sghmc", "size", "speed"),
}
CORES = sorted(os.sched_getaffinity(0))
WRITING = threading.Lock()


def script_of(line):
    return ROOT / line.split()[1]


def run(line, data):
    python, *arguments = (str(data) if word == "DATA" else word for word in shlex.split(line))
    threads = str(len(os.sched_getaffinity(0)))
    return subprocess.run(
        [sys.executable if python == "python" else python, *arguments],
        cwd=ROOT,
        env=os.environ | {"PYTHONPATH": str(ROOT / "src"), "OMP_NUM_THREADS": threads},
        stdout=subprocess.PIPE,
        text=True,
    )


def processor():
    """Such as "AMD EPYC (family 25), with AVX2"."""
    facts = dict(re.findall(r"(.*?)\s*: (.*)", Path("/proc/cpuinfo").read_text("utf-8")))
    family = f" (family {facts['cpu family']})" if "cpu family" in facts else ""
    vectors = torch.backends.cpu.get_cpu_capability()
    return f"{facts.get('model name', platform.machine())}{family}, with {vectors}"


def sources(line):
    """The script, and those that it uses from its own folder or from the tests."""
    paths = [script_of(line)]
    for path in paths:
        names = re.findall(r'^(?:from|import) (\w+)|"(\w+)\.py"', path.read_text("utf-8"), re.M)
        folders = path.parent, ROOT / "tests"
        used = (folder / f"{''.join(name)}.py" for name in names for folder in folders)
        paths += [other for other in dict.fromkeys(used) if other.exists() and other not in paths]
    return paths


def version(line):
    """A hash of the processor, the library, and the script's sources."""
    paths = sources(line) + sorted(p for p in (ROOT / "src").rglob("*") if p.suffix in CODE)
    code = b"".join([processor().encode(), *map(Path.read_bytes, paths)])
    return hashlib.sha256(code).hexdigest()[:12]


def versions(journal):
    """Return the version that made each part."""
    entries = journal.read_text("utf-8").splitlines() if journal.exists() else []
    return dict(reversed(entry.split(" ", 1)) for entry in entries)


def rewrite(path, text):
    (beside := path.with_suffix(".part")).write_text(text, "utf-8")
    beside.replace(path)


def make(line, options):
    """Run one script and write its part. Return whether it failed."""
    started, current = time.monotonic(), version(line)
    done = run(line, options.data.resolve())
    print(f"{time.monotonic() - started:5.0f} s  {line}", flush=True)
    if done.returncode:
        return done.returncode != NOT_HERE
    count = len(os.sched_getaffinity(0))
    where = f"\n\n*On {count} core{'s' * (count > 1)} of {processor()}.*" * (" benchmarks/" in line)
    with WRITING:
        page = options.page.read_text("utf-8")
        old = next(part[0] for part in PART.finditer(page) if part[1] == line)
        new = f"<!-- {line} -->\n\n{done.stdout.strip()}{where}\n\n<!-- end -->"
        rewrite(options.page, page.replace(old, new))
        entries = sorted((versions(options.journal) | {line: current}).items())
        rewrite(options.journal, "".join(f"{made} {part}\n" for part, made in entries))
    return False


def side_by_side(work, lines):
    """Give each thread a core, which the scripts that it starts inherit."""
    free = queue.SimpleQueue()
    for core in CORES:
        free.put({core})
    with ThreadPoolExecutor(
        len(CORES), initializer=lambda: os.sched_setaffinity(0, free.get())
    ) as pool:
        return list(pool.map(work, lines))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("page", type=Path)
    parser.add_argument("data", type=Path)
    parser.add_argument("only", nargs="*", help="names of scripts, without .py, to run in any case")
    parser.add_argument("--journal", type=Path, default=ROOT / "benchmarks" / "journal.txt")
    options = parser.parse_args()
    names = {line: script_of(line).stem for line in PART.findall(options.page.read_text("utf-8"))}
    if unknown := set(options.only) - set(names.values()):
        parser.error(f"{options.page} names no {', '.join(sorted(unknown))}")
    if not options.data.is_dir():
        parser.error(f"{options.data} is no folder. docs/benchmarks.md says what it must hold")
    made = versions(options.journal)
    due = [line for line in names if names[line] in options.only]
    due = due or [line for line in names if made.get(line) != version(line)]
    print(f"Making {len(due)} of {len(names)} parts.", flush=True)
    alone, others = (
        [line for line in due if (names[line] in ALONE) == is_alone] for is_alone in (True, False)
    )
    work = functools.partial(make, options=options)
    outcomes = zip([*others, *alone], [*side_by_side(work, others), *map(work, alone)], strict=True)
    if failed := [names[line] for line, has_failed in outcomes if has_failed]:
        raise SystemExit(f"Left as they were: {', '.join(failed)}.")


if __name__ == "__main__":
    main()
