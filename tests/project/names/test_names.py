"""The source keeps to the rules for names that docs/architecture.md states."""

import ast
from collections import defaultdict
from pathlib import Path

import dubito

SOURCE = Path(dubito.__file__).parent
TREES = {path: ast.parse(path.read_text("utf-8")) for path in sorted(SOURCE.rglob("*.py"))}
#: These say nothing of what a variable holds, or are not the field's terms.
VAGUE = {"own", "found", "one", "some", "law", "slope", "slopes", "pull", "force", "ascent", "show"}
#: Users know these by their modules, such as `db.Laplace` and `db.priors.Laplace`.
PUBLIC_TWINS = {"IVON", "Laplace", "StudentT", "SGMCMC"}


def variables(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef) and node.name == "align":
            continue  # Its argument `law` is documented.
        for child in ast.iter_child_nodes(node):
            if isinstance(child, ast.Name) and isinstance(child.ctx, ast.Store):
                yield child.id, child.lineno
        if isinstance(node, ast.FunctionDef | ast.Lambda):
            arguments = (a for a in ast.walk(node.args) if isinstance(a, ast.arg))
            yield from ((argument.arg, argument.lineno) for argument in arguments)


def types(tree):
    """Yield the names of a module's classes and type aliases."""
    for node in tree.body:
        if isinstance(node, ast.ClassDef):
            yield node.name
        elif isinstance(node, ast.Assign) and isinstance(node.value, ast.Subscript | ast.BinOp):
            names = (target.id for target in node.targets if isinstance(target, ast.Name))
            yield from (name for name in names if not name.isupper())


def test_variables_are_named_for_what_they_hold():
    vague = [
        f"{path.relative_to(SOURCE)}:{line} {name}"
        for path, tree in TREES.items()
        for name, line in variables(tree)
        if name in VAGUE
    ]
    assert vague == []


def test_no_two_types_share_a_name():
    homes = defaultdict(list)
    for path, tree in TREES.items():
        for name in types(tree):
            homes[name.lstrip("_")].append(str(path.relative_to(SOURCE)))
    shared = {name: paths for name, paths in homes.items() if len(paths) > 1}
    assert {name: paths for name, paths in shared.items() if name not in PUBLIC_TWINS} == {}
