"""The kernels' source keeps to the Python that NKI's parser accepts, in every branch."""

import ast
import inspect
import unittest

from tests.neuron import model
from tests.support.environment import ROOT, for_each

SOURCES = {path.stem: path for path in (ROOT / "fusedlayers/backends/nki/kernels").glob("[a-z]*.py")}
NAMESPACES = {"nl": model.language, "nisa": model.isa}

# An allowlist: what the language guide lists, and what AWS's own kernel library uses.
_SYNTAX = (
    *(ast.Assign, ast.AugAssign, ast.Assert, ast.Expr, ast.For, ast.If, ast.Return),
    *(
        ast.Attribute,
        ast.Call,
        ast.Constant,
        ast.IfExp,
        ast.List,
        ast.Name,
        ast.Slice,
        ast.Subscript,
        ast.Tuple,
    ),
    *(ast.BinOp, ast.BoolOp, ast.Compare, ast.UnaryOp, ast.keyword, ast.expr_context, ast.boolop),
    *(ast.Add, ast.Sub, ast.Mult, ast.Div, ast.FloorDiv, ast.Mod, ast.Not, ast.USub),
    *(ast.Eq, ast.NotEq, ast.Lt, ast.LtE, ast.Gt, ast.GtE),
)
_FUNCTIONS = {"range", "len", "min", "max", "math.sqrt"}
_METHODS = {"append", "extend", "reshape", "broadcast"}
_IMPORTS = ("math", "typing", "nki", "fusedlayers.backends.nki.kernels")


def violations(source):
    module, found, helpers = ast.parse(source), [], set()
    for node in module.body:
        if isinstance(node, ast.Import | ast.ImportFrom):
            origin = getattr(node, "module", node.names[0].name)
            found += [] if origin.startswith(_IMPORTS) else [f"import of {origin}"]
            helpers |= {alias.name for alias in node.names}
        elif isinstance(node, ast.FunctionDef) and not node.decorator_list:  # an entry point cannot be called
            helpers.add(node.name)
        elif isinstance(node, ast.Assign):  # the kernel cache does not see globals change
            found += [] if isinstance(node.value, ast.Constant | ast.Name) else ["a global that may change"]
        elif not isinstance(node, ast.FunctionDef | ast.Expr):
            found.append(type(node).__name__)
    for function in module.body:
        if isinstance(function, ast.FunctionDef):
            if function.args.kwonlyargs or function.args.vararg or function.args.kwarg:
                found.append("a starred or keyword-only parameter")
            for statement in function.body:
                found += filter(None, (_violation(node, helpers) for node in ast.walk(statement)))
    return found


def _violation(node, helpers):
    if not isinstance(node, _SYNTAX):
        return type(node).__name__
    if isinstance(node, ast.For) and (node.orelse or not isinstance(node.target, ast.Name)):
        return "a for with several targets or an else"
    if isinstance(node, ast.Constant) and type(node.value) is int and node.value >= 2**31:
        return "an int beyond 32 bits"
    if isinstance(node, ast.Attribute):
        namespace = NAMESPACES.get(ast.unparse(node.value))
        return f"unknown {ast.unparse(node)}" if namespace and not hasattr(namespace, node.attr) else None
    return _call_violation(node, helpers) if isinstance(node, ast.Call) else None


def _call_violation(call, helpers):
    name = ast.unparse(call.func)
    owner, _, member = name.rpartition(".")
    if any(keyword.arg is None for keyword in call.keywords):
        return "Starred"
    if owner not in NAMESPACES:
        known = name in _FUNCTIONS or name in helpers or (owner and member in _METHODS)
        return None if known else f"a call of {name}"
    if owner == "nisa" and call.args:  # releases have reordered parameters
        return f"a positional argument of {name}"
    try:
        signature = inspect.signature(getattr(NAMESPACES[owner], member, None))
        signature.bind(*call.args, **{keyword.arg: None for keyword in call.keywords})
    except TypeError:
        return f"a call that does not fit {name}"
    return None


class SourceTest(unittest.TestCase):
    def test_the_kernels_keep_to_the_subset(self):
        self.assertIn("attention", SOURCES)
        for name, path in SOURCES.items():
            with self.subTest(name):
                self.assertEqual(violations(path.read_text()), [])

    @for_each(
        identity=("return x is None", "Is"),
        comprehension=("return [tile for tile in x]", "ListComp"),
        closure=("return lambda: x", "Lambda"),
        nested_function=("def inner(): return x", "FunctionDef"),
        exception=("raise x", "Raise"),
        context=("with x: return x", "With"),
        unpacking=("return min(*x)", "Starred"),
        enumerate=("return enumerate(x)", "a call of enumerate"),
        pairs=("for a, b in x: return a", "a for with several targets or an else"),
        numpy=("return np.exp(x)", "a call of np.exp"),
        removed_function=("return nl.arange(4)", "unknown nl.arange"),
        removed_parameter=(
            "nisa.tensor_copy(dst=x, src=x, mask=x)",
            "a call that does not fit nisa.tensor_copy",
        ),
        missing_dst=("nisa.reciprocal(data=x)", "a call that does not fit nisa.reciprocal"),
    )
    def test_the_check_notices(self, case):
        self.assertIn(case[1], violations(f"def kernel(x):\n    {case[0]}"))

    def test_the_check_reads_signatures_and_globals(self):
        source = "import numpy\nSEEN = []\ndef kernel(x, *, flag): return x"
        self.assertEqual(
            violations(source),
            ["import of numpy", "a global that may change", "a starred or keyword-only parameter"],
        )
