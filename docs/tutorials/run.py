"""Run the tutorials from top to bottom, and put what they print and draw into their pages.

A page's `python` blocks share one namespace, and its `sh` blocks hold `dubito` commands. They run
in an empty folder, in which `data` is the data folder. What a block prints, and its figure, go
between the `<!-- output -->` or `<!-- output: WHAT THE FIGURE SHOWS -->` below it and the next
`<!-- end -->`. After every block, the tests run a page's `<!-- small: CODE -->`, to cut its sizes.
"""

import argparse
import contextlib
import io
import re
import shlex
import tempfile
import warnings
from pathlib import Path

import matplotlib
from matplotlib import pyplot

import dubito as db
from dubito import cli

HERE = Path(__file__).resolve().parent
PAGES = sorted(HERE.glob("*.md"))
BLOCK = re.compile(
    r"^(?P<block>```(?P<language>python|sh)\n(?P<code>.*?)^```\n)"
    r"(?:\n(?P<mark><!-- output(?:: (?P<figure>[^\n]*))? -->)\n.*?<!-- end -->\n)?",
    re.DOTALL | re.MULTILINE,
)


def printed_by(language, code, names):
    """Run a block, and return what a terminal would show of it."""
    with contextlib.redirect_stdout(io.StringIO()) as shown, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        warnings.simplefilter("always", db.TrustWarning)
        warnings.showwarning = lambda message, *_: print(f"TrustWarning: {message}")
        if language == "python":
            exec(code, names)
        for line in code.splitlines() if language == "sh" else ():
            command, *arguments = shlex.split(line, comments=True)
            if command != "dubito" or cli.main(arguments):
                raise RuntimeError(f"{line} failed")
    return shown.getvalue().rstrip()


def executed(page, data, pictures, *, is_small=False):
    """Return the page with fresh outputs. Its figures are saved in the folder `pictures`."""
    text, names, saved = page.read_text("utf-8"), {"__name__": "__main__"}, []
    smaller = "\n".join(re.findall(r"<!-- small: (.*) -->", text)) * is_small

    def with_output(match):
        shown, parts = printed_by(match["language"], match["code"], names), []
        exec(smaller, names)
        if bool(pyplot.get_fignums()) != bool(match["figure"]) or (shown and not match["mark"]):
            raise RuntimeError(f"{page.name} has no place for the output of:\n{match['code']}")
        parts += [f"```text\n{shown}\n```"] * bool(shown)
        if match["figure"]:
            saved.append(f"{page.stem}_{len(saved) + 1}.png")
            pyplot.savefig(pictures / saved[-1], dpi=100)
            pyplot.close("all")
            parts.append(f"![{match['figure']}](images/{saved[-1]})")
        output = "\n\n".join([match["mark"], *parts, "<!-- end -->"]) if match["mark"] else ""
        return match["block"] + f"\n{output}\n" * bool(output)

    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        Path("data").symlink_to(data, target_is_directory=True)
        return BLOCK.sub(with_output, text)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path, help="see docs/benchmarks.md for what it holds")
    parser.add_argument("only", nargs="*", help="names of pages, without .md")
    options = parser.parse_args()
    if unknown := set(options.only) - {page.stem for page in PAGES}:
        parser.error(f"there is no tutorial {', '.join(sorted(unknown))}")
    matplotlib.use("agg")
    (pictures := HERE / "images").mkdir(exist_ok=True)
    for page in (page for page in PAGES if page.stem in (options.only or [page.stem])):
        print(page.name, flush=True)
        page.write_text(executed(page, options.data.resolve(), pictures), "utf-8")


if __name__ == "__main__":
    main()
