"""Parse a formula into response, predictors and offsets, and translate each factor to Python.

Functions and values have separate namespaces, as in R, so `log(log)` is the logarithm of a column.
"""

import ast
import functools
import keyword
import operator
import re
from collections import Counter, defaultdict
from dataclasses import dataclass, replace
from types import CodeType
from typing import Any

from formulaic import Formula, SimpleFormula
from formulaic.errors import FormulaicError
from formulaic.parser import DefaultFormulaParser, DefaultOperatorResolver
from formulaic.parser.types import Factor, Operator, OrderedSet, Term

from jaxdev.errors import DataError
from jaxdev.model.transforms import FUNCTIONS, NAMESPACES

# A string literal, a name in backticks, or a word that is not an attribute or a keyword argument.
_TOKEN = re.compile(
    r"""(?:"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*')|`(?P<quoted>[^`]*)`"""
    r"|(?P<word>(?:\w|[^\x00-\x7f\s])+)(?P<is_keyword>\s*=(?!=))?"
)
_PLACEHOLDER = re.compile(r"_name_([0-9a-f]*)_([qu])")
_COMPARISONS = {"Eq": "eq", "NotEq": "ne", "Lt": "lt", "LtE": "le", "Gt": "gt", "GtE": "ge"}


def _encode_names(text: str) -> str:
    """Replace quoted and non-ASCII names, which Python would reject or normalise, by ASCII ones."""

    def encode_match(match: re.Match[str]) -> str:
        if match["quoted"] is not None:
            return f" {_encode_name(match['quoted'])} "
        is_attribute = text[match.start() - 1 : match.start()] == "."
        if match["word"] is None or match["is_keyword"] or is_attribute or match[0].isascii():
            return match[0]
        return _encode_name(match[0])

    return _TOKEN.sub(encode_match, text)


def _encode_name(name: str) -> str:
    """An ASCII identifier for `name`. The last letter says whether it is displayed in backticks."""
    is_identifier = name.isidentifier() and not keyword.iskeyword(name)
    if is_identifier and name.isascii():
        return name
    return f"_name_{name.encode().hex()}_{'u' if is_identifier else 'q'}"


def _decode_names(text: str, *, quote: bool = False) -> str:
    """The inverse of `_encode_names`, with backticks only if `quote`."""

    def decode_match(match: re.Match[str]) -> str:
        name = bytes.fromhex(match[1]).decode()
        return f"`{name}`" if quote and match[2] == "q" else name

    return _PLACEHOLDER.sub(decode_match, text)


@dataclass(frozen=True)
class Expression:
    """A column or a Python expression."""

    #: The display name, which is unique within a formula.
    text: str
    #: The columns and the caller's variables that it uses as values.
    names: tuple[str, ...]
    #: Python code for `compile_source`; None for a column.
    source: str | None = None
    #: The names that it calls, and the modules whose attributes it uses.
    functions: frozenset[str] = frozenset()
    #: The attributes of plain names, as (name, attribute).
    attributes: frozenset[tuple[str, str]] = frozenset()
    #: The last name of everything that it calls: `log` of `np.log`, `shift` of `x.shift`.
    callees: frozenset[str] = frozenset()
    #: Names anywhere in the first argument of `C`, and those that are all of it.
    names_in_factors: frozenset[str] = frozenset()
    factor_names: frozenset[str] = frozenset()
    #: Names that are added or subtracted.
    summed_names: frozenset[str] = frozenset()
    #: Names in the later arguments of a built-in function, such as its knots.
    parameter_names: frozenset[str] = frozenset()
    #: Whether it may use other rows or external state, which only evaluating it can detect.
    is_opaque: bool = False


@functools.lru_cache(maxsize=1024)
def compile_source(source: str) -> CodeType:
    """Compile an `Expression.source`, whose globals are `_values`, `_functions` and two hooks.

    `_bind(call_index, function)` returns the callable for each call, and `_compare(operator, left,
    right)` performs each comparison, with an operator from the module `_operator`.
    """
    return compile(source, "<formula>", "eval")


def _create_lookup(mapping: str, name: str) -> ast.expr:
    return ast.Subscript(ast.Name(mapping), ast.Constant(name))


class _Translator(ast.NodeTransformer):
    """Rewrites names as lookups in `_values` or `_functions`, and records how each is used."""

    def __init__(self, overrides: frozenset[str]) -> None:
        self.overrides, self.is_opaque, self.call_count = overrides, False, 0
        self.names: list[str] = []
        self.local_names: list[set[str]] = []
        #: The contents of `Expression`'s sets, by field name.
        self.uses: dict[str, set[Any]] = defaultdict(set)

    def _get_free_name(self, node: ast.AST) -> str | None:
        match node:
            case ast.Name(id=name) if not any(name in names for names in self.local_names):
                return _decode_names(name)
            case ast.Call(func=ast.Name(id="Q"), args=[ast.Constant(value=str(name))]):
                return None if "Q" in self.overrides else name
        return None

    def _visit_recording(self, node: Any, use: str | None) -> Any:
        start = len(self.names)
        result = self.visit(node)
        if use is not None:
            self.uses[use].update(self.names[start:])
        return result

    def visit(self, node: ast.AST) -> Any:
        if (name := self._get_free_name(node)) is not None:
            self.names.append(name)
            return _create_lookup("_values", name)
        self.is_opaque |= isinstance(node, ast.Subscript | ast.MatMult | ast.In | ast.NotIn)
        if isinstance(node, ast.Lambda):
            local_names = {a.arg for a in ast.walk(node.args) if isinstance(a, ast.arg)}
        elif generators := getattr(node, "generators", None):
            targets = (part for generator in generators for part in ast.walk(generator.target))
            local_names = {part.id for part in targets if isinstance(part, ast.Name)}
        else:
            return super().visit(node)
        self.is_opaque = True
        self.local_names.append(local_names)
        result = self.generic_visit(node)
        self.local_names.pop()
        return result

    def visit_BinOp(self, node: ast.BinOp) -> ast.AST:
        if isinstance(node.op, ast.BitXor):
            raise DataError("Inside an expression, ^ is not a power. Write x**2")
        if isinstance(node.op, ast.Add | ast.Sub):
            if isinstance(node.left, ast.Compare) and isinstance(node.right, ast.Compare):
                raise DataError("To add two conditions, make one a number: 1 * (a > 0) + (b > 0)")
            operands = map(self._get_free_name, (node.left, node.right))
            self.uses["summed_names"].update(filter(None, operands))
        return self.generic_visit(node)

    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        self.generic_visit(node)
        name = _COMPARISONS.get(type(node.ops[0]).__name__)
        if name is None or len(node.ops) > 1 or self.local_names:
            return node
        function = ast.Attribute(ast.Name("_operator"), name)
        return ast.Call(ast.Name("_compare"), [function, node.left, *node.comparators], [])

    def visit_Attribute(self, node: ast.Attribute, *, is_method: bool = False) -> ast.AST:
        name = self._get_free_name(node.value) if isinstance(node.value, ast.Name) else None
        if name is not None and not is_method:
            self.uses["attributes"].add((name, node.attr))
            is_built_in = name in NAMESPACES and hasattr(NAMESPACES[name], node.attr)
            if is_built_in or f"{name}.{node.attr}" in self.overrides:
                self.uses["functions"].add(name)
                # A ufunc without core dimensions has the signature None.
                member = getattr(NAMESPACES.get(name), node.attr, None)
                is_elementwise = name == "contr" or getattr(member, "signature", True) is None
                self.is_opaque |= not (is_built_in and is_elementwise)
                return ast.Attribute(_create_lookup("_functions", name), node.attr)
        self.is_opaque = True
        return self.generic_visit(node)

    def visit_Call(self, node: ast.Call) -> ast.AST:
        name = self._get_free_name(node.func)
        is_built_in = name in FUNCTIONS and name not in self.overrides
        if name is not None:
            self.uses["functions"].add(name)
            self.uses["callees"].add(name)
            self.is_opaque |= not is_built_in or name == "lag"
            function = _create_lookup("_functions", name)
        elif isinstance(node.func, ast.Attribute):
            self.uses["callees"].add(node.func.attr)
            # `np.mean()` can only be a method of a column named `np`.
            is_method = not (node.args or node.keywords) and ast.unparse(node.func.value) == "np"
            function = self.visit_Attribute(node.func, is_method=is_method)  # type: ignore[assignment]
        else:
            self.is_opaque, function = True, self.visit(node.func)
        is_factor = is_built_in and name == "C"
        if is_factor and node.args:
            self.uses["factor_names"].update(filter(None, [self._get_free_name(node.args[0])]))
        first = "names_in_factors" if is_factor else None
        later = "parameter_names" if is_built_in else None
        args = [self._visit_recording(a, later if k else first) for k, a in enumerate(node.args)]
        keywords = [self._visit_recording(argument, later) for argument in node.keywords]
        # A lambda may run once for each group, so a transform in it must not keep its state.
        if not self.local_names:
            self.call_count += 1
            function = ast.Call(ast.Name("_bind"), [ast.Constant(self.call_count), function], [])
        return ast.Call(function, args, keywords)


@functools.lru_cache(maxsize=1024)
def translate_expression(code: str, overrides: frozenset[str]) -> Expression:
    """The `Expression` of Python `code`, whose names have been through `_encode_names`.

    `overrides` holds the built-in functions that the caller redefines, and as `module.attribute`
    the uses of the caller's modules that have a column's name.
    """
    translator = _Translator(overrides)
    source = ast.unparse(translator.visit(ast.parse(code, mode="eval")))
    text, names = _decode_names(code, quote=True), tuple(dict.fromkeys(translator.names))
    uses = {use: frozenset(items) for use, items in translator.uses.items()}
    return Expression(text, names, source, is_opaque=translator.is_opaque, **uses)


@dataclass(frozen=True, eq=False)
class ParsedFormula:
    """A formula's parts. To formulaic, each factor is a name whose values are supplied."""

    response: Expression
    predictors: Any
    offsets: Any

    @property
    def response_column(self) -> str | None:
        """The response, if it is just a column."""
        return self.response.names[0] if self.response.source is None else None

    @property
    def is_survival(self) -> bool:
        """Whether the response is `Surv(time, event)`."""
        return self.response.source is not None and self.response.text.startswith("Surv(")

    @functools.cached_property
    def expressions(self) -> list[Expression]:
        """Every factor once, the response first."""
        right = list_expressions([*self.predictors, *self.offsets])
        return list(dict.fromkeys([self.response, *right]))

    @functools.cached_property
    def plain_columns(self) -> frozenset[str]:
        """The predictors that are plain column names, such as `x`."""
        return frozenset(e.names[0] for e in list_expressions(self.predictors) if e.source is None)

    @functools.cached_property
    def names_in_factors(self) -> frozenset[str]:
        """Names anywhere inside a `C(...)`."""
        return frozenset().union(*(expression.names_in_factors for expression in self.expressions))

    @functools.cached_property
    def factor_names(self) -> frozenset[str]:
        """Names that are the whole first argument of a `C(...)`."""
        return frozenset().union(*(expression.factor_names for expression in self.expressions))


def list_expressions(terms: Any) -> list[Expression]:
    """The factors of `terms` apart from literals, each once."""
    factors = (factor for term in terms for factor in term.factors if factor.metadata)
    return list({factor.expr: factor.metadata["expression"] for factor in factors}.values())


def list_variable_names(terms: Any) -> list[str]:
    """The names that `terms` use as values, each once."""
    return list(dict.fromkeys(name for e in list_expressions(terms) for name in e.names))


def format_term(term: Any) -> str:
    """The display name of a term."""
    return ":".join(f.expr if f.metadata else f.expr.strip() for f in term.factors)


def get_quoting_hint(formula: str, names: list[str]) -> str:
    """Advice on the first column name in `formula` that needs quoting, if any."""
    for name in names:
        if keyword.iskeyword(name) and re.search(rf"\(.*\b{name}\b", formula):
            return f" `{name}` is a Python keyword: inside an expression, write Q({name!r})."
        if name and not name.isidentifier() and name in re.sub(r"`[^`]*`", "", formula):
            return f" Put a name such as `{name}` in backticks."
    return ""


def _nest_terms(nested: Any, parents: Any) -> Any:
    parent = functools.reduce(operator.mul, parents)
    return OrderedSet(parent * term for term in nested)


class _OperatorResolver(DefaultOperatorResolver):  # type: ignore[misc]
    """R's `b %in% a` is `a:b` and binds tighter than `*`. formulaic's would add the term `a`."""

    @property
    def operators(self) -> list[Operator]:
        nest = Operator("in", arity=2, precedence=250, associativity="left", to_terms=_nest_terms)
        return [*(other for other in super().operators if other.symbol != "in"), nest]


def _read_expression(factor: Factor, overrides: frozenset[str]) -> Expression:
    if factor.eval_method.value == "python":
        return translate_expression(factor.expr, overrides)
    name = _decode_names(factor.expr)
    return Expression(name, (name,))


def _convert_terms(terms: Any, overrides: frozenset[str]) -> list[Term]:
    """`terms` under their display names, with each factor's `Expression` as its metadata."""
    factors = {f for term in terms for f in term.factors if f.eval_method.value != "literal"}
    expressions = {factor: _read_expression(factor, overrides) for factor in factors}
    products = {tuple(f for f in term.factors if f in factors) for term in terms}
    name_counts = Counter(
        ":".join(expressions[factor].text for factor in product) or "Intercept"
        for product in products | {(factor,) for factor in factors}
    )

    def convert_factor(factor: Factor) -> Factor:
        if factor not in factors:
            # formulaic identifies a factor by its text, so the intercept would equal a column `1`.
            return Factor(f"{factor.expr} ", eval_method="literal")
        expression = expressions[factor]
        if expression.source is None and name_counts[expression.text] > 1:
            expression = replace(expression, text=f"`{expression.text}`")
        return Factor(expression.text, eval_method="lookup", metadata={"expression": expression})

    return [Term(map(convert_factor, term.factors)) for term in terms]


def _is_offset(factor: Factor) -> bool:
    return factor.expr.startswith("offset(") and factor.metadata["expression"].source is not None


@functools.lru_cache(maxsize=256)
def parse_formula(
    formula: str,
    available: tuple[str, ...],
    overrides: frozenset[str],
    shared_response: Expression | None = None,
) -> ParsedFormula:
    """Parse `formula`, where `.` is the `available` columns. See also `translate_expression`.

    A parameter's formula has no left side, and takes the `shared_response` of the main one.
    """
    placeholder = "" if shared_response is None else "_response_ "
    try:
        formula_tree: Any = Formula.from_spec(
            placeholder + _encode_names(formula),
            parser=DefaultFormulaParser(_OperatorResolver()),
            context={"__formulaic_variables_available__": list(map(_encode_name, available))},
        )
        left: Any = getattr(formula_tree, "lhs", None)
        right = getattr(formula_tree, "rhs", None)
        is_two_sided = isinstance(left, SimpleFormula) and isinstance(right, SimpleFormula)
        if not is_two_sided or [(len(term.factors), term.degree) for term in left] != [(1, 1)]:
            raise DataError("A formula has the form 'response ~ predictors', with one response")
        response = shared_response or _read_expression(left[0].factors[0], overrides)
        terms = _convert_terms(right, overrides)
    except (FormulaicError, SyntaxError, DataError) as error:
        # Its later lines repeat the formula, with a terminal's colour codes.
        reason = _decode_names(str(error).partition("\n")[0])
        if re.search(r"\([^()]*%in%|%in%\s*(c\(|\[)", formula):
            reason += ". To test membership, write I(g.isin(['a', 'b']))"
        raise DataError(f"Cannot read the formula {formula!r}: {reason.rstrip('.')}.") from error
    # formulaic would let `.` include a response that has the name of a function.
    if not set(response.names).isdisjoint(available):
        available = tuple(name for name in available if name not in response.names)
        return parse_formula(formula, available, overrides, shared_response)
    offsets = [term for term in terms if any(map(_is_offset, term.factors))]
    if any(len(term.factors) > 1 for term in offsets):
        raise DataError(f"An offset() cannot be part of an interaction, as it is in {formula!r}.")
    predictors = SimpleFormula([term for term in terms if term not in offsets])
    return ParsedFormula(response, predictors, SimpleFormula(offsets))
