"""The script that writes the manual's figures goes on where it stopped."""

import runpy
import subprocess
import sys
from pathlib import Path

REFRESH = Path(__file__).parents[3] / "benchmarks" / "refresh.py"


def test_a_second_run_makes_only_the_tables_that_are_missing(tmp_path):
    first, second, page = (tmp_path / name for name in ("first.py", "second.py", "page.md"))
    page.write_text("".join(f"<!-- python {s} -->\nold\n<!-- end -->\n" for s in (first, second)))
    command = [sys.executable, REFRESH, page, tmp_path, "--journal", tmp_path / "journal.txt"]

    first.write_text("print('one')")
    second.write_text("raise SystemExit(1)")
    assert (
        "Left as they were: second" in subprocess.run(command, capture_output=True).stderr.decode()
    )
    assert [line for line in page.read_text().split("\n") if line.isalpha()] == ["one", "old"]

    page.write_text(page.read_text().replace("\none\n", "\nkept\n"))
    second.write_text("import helper")
    for word in ("two", "changed"):
        (tmp_path / "helper.py").write_text(f"print('{word}')")
        subprocess.run(command, check=True)
        assert [line for line in page.read_text().split("\n") if line.isalpha()] == ["kept", word]


def test_a_table_depends_on_the_models_that_its_script_takes_from_the_tests():
    paths = runpy.run_path(str(REFRESH))["sources"]("python benchmarks/zoo_quality.py")
    assert {path.name for path in paths} == {"zoo_quality.py", "zoo.py", "more_models.py"}
