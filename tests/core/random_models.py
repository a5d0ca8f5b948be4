"""Seeded random models, each as PRISM, as JANI and as plain Python in exact arithmetic."""

import dataclasses
import decimal
import itertools
import json
import math
import operator
from collections.abc import Callable
from fractions import Fraction

DIGITS = decimal.Context(prec=60, traps=[decimal.InvalidOperation, decimal.DivisionByZero, decimal.Overflow])
RANGES = {"x": (-6, 6), "y": (-3, 4)}
NUMBERS = ("0", "1", "2", "3", "4", "5", "7", "10", "49", "0.1", "0.3", "0.5", "2.5", "1e-1", "2.0")


class UndefinedError(ArithmeticError):
    pass


def precisely(function, *arguments):
    """To 60 digits, and exact if it is a simple fraction."""
    with decimal.localcontext(DIGITS):
        value = function(*(decimal.Decimal(a.numerator) / a.denominator for a in arguments))
    if not value.is_finite():
        raise UndefinedError
    if value and abs(value.adjusted()) > 40:
        raise NotImplementedError("too far from 1 for 60 digits")
    simple = Fraction(value).limit_denominator(10**12)
    return simple if abs(simple - Fraction(value)) < 1e-50 else Fraction(value)


def power(a, b):
    return Fraction(a) ** int(b) if b == int(b) and abs(b) <= 1000 else precisely(operator.pow, a, b)


def modulo(a, b):
    if b < 0 and a % b:
        raise UndefinedError
    return a % b


def logarithm(a, b):
    if min(a, b) <= 0:
        raise UndefinedError
    return precisely(lambda a, b: a.ln() / b.ln(), a, b)


def either(state, *sides):
    """True if one side is, even where the other is undefined."""
    failure = None
    for side in sides:
        try:
            if side(state):
                return True
        except ArithmeticError as error:
            failure = error
    if failure:
        raise failure
    return False


# How tightly each binds in PRISM's grammar, its name in JANI, and its meaning.
INFIX = {
    "<=>": (2, "=", operator.eq),
    "=": (6, "=", operator.eq),
    "!=": (6, "≠", operator.ne),
    "<": (7, "<", operator.lt),
    "<=": (7, "≤", operator.le),
    ">": (7, ">", operator.gt),
    ">=": (7, "≥", operator.ge),
    "+": (8, "+", operator.add),
    "-": (8, "-", operator.sub),
    "*": (9, "*", operator.mul),
    "/": (9, "/", lambda a, b: Fraction(a) / b if b else a * math.inf),
    "^": (10, "pow", power),
    "=>": (1, "⇒", lambda state, a, b: either(state, lambda s: not a(s), b)),
    "|": (3, "∨", either),
    "&": (4, "∧", lambda state, a, b: not either(state, lambda s: not a(s), lambda s: not b(s))),
}
FUNCTIONS = {"min": min, "max": max, "mod": modulo, "pow": power, "log": logarithm}


@dataclasses.dataclass
class Expression:
    prism: str
    jani: object
    value: Callable
    binding: int = 12

    def within(self, binding):
        return self.prism if self.binding >= binding else f"({self.prism})"


def literal(text):
    return Expression(text, json.loads(text), lambda _: Fraction(text))


def name(text):
    return Expression(text, text, operator.itemgetter(text))


def infix(sign, a, b):
    binding, op, meaning = INFIX[sign]
    text = f"{a.within(binding + (sign in ('=>', '^')))} {sign} {b.within(binding + 1)}"
    lazy = sign in ("=>", "|", "&")
    value = (lambda s: meaning(s, a.value, b.value)) if lazy else (lambda s: meaning(a.value(s), b.value(s)))
    return Expression(text, {"op": op, "left": a.jani, "right": b.jani}, value, binding)


def call(function, a, b):
    jani = {"op": function.replace("mod", "%"), "left": a.jani, "right": b.jani}
    return Expression(
        f"{function}({a.prism}, {b.prism})", jani, lambda s: FUNCTIONS[function](a.value(s), b.value(s))
    )


def rounded(function, a):
    if function == "round":
        return dataclasses.replace(rounded("floor", infix("+", a, literal("0.5"))), prism=f"round({a.prism})")
    meaning = getattr(math, function)
    return Expression(
        f"{function}({a.prism})", {"op": function, "exp": a.jani}, lambda s: meaning(a.value(s))
    )


def minus(a):
    return Expression(f"-{a.within(11)}", {"op": "-", "left": 0, "right": a.jani}, lambda s: -a.value(s), 11)


def choice(c, a, b):
    jani = {"op": "ite", "if": c.jani, "then": a.jani, "else": b.jani}
    text = f"{c.within(1)} ? {a.within(1)} : {b.prism}"
    return Expression(text, jani, lambda s: a.value(s) if c.value(s) else b.value(s), 0)


class Draw:
    """Expressions over some numbers and some conditions."""

    def __init__(self, random, numbers, conditions):
        self.random, self.numbers, self.conditions = random, list(numbers), list(conditions)

    def number(self, depth):
        pick, kind = self.random.choice, self.random.randrange(12) if depth else -1
        if kind < 1:
            return (
                pick(self.numbers) if self.numbers and self.random.random() < 0.6 else literal(pick(NUMBERS))
            )
        a, b = self.number(depth - 1), self.number(depth - 1)
        if kind < 5:
            return infix(pick("+-*"), a, b)
        if kind == 5:
            return minus(a)
        if kind == 6:
            return rounded(pick(("floor", "ceil", "round")), a)
        if kind == 7:
            return (
                choice(self.condition(depth - 1), a, b) if pick((0, 1)) else call(pick(("min", "max")), a, b)
            )
        usual = self.random.random() < 0.96  # Otherwise it may well be undefined.
        if kind == 8:
            return infix("/", a, literal(pick(NUMBERS[1:])) if usual else b)
        if kind == 9:
            return call("mod", a, literal(pick("23457")) if usual else b)
        if kind == 10:
            b = literal(pick("023")) if usual else b
            return infix("^", a, b) if pick((0, 1)) else call("pow", a, b)
        return call("log", call("max", a, literal("1")), literal(pick("235"))) if usual else call("log", a, b)

    def condition(self, depth):
        pick, kind = self.random.choice, self.random.randrange(10) if depth else 0
        if kind == 0 and self.conditions:
            return pick(self.conditions)
        if kind < 5:
            return infix(pick(("=", "!=", "<", "<=", ">", ">=")), self.number(depth), self.number(depth // 2))
        a, b = self.condition(depth - 1), self.condition(depth - 1)
        if kind == 5:
            return Expression(f"!{a.within(5)}", {"op": "¬", "exp": a.jani}, lambda s: not a.value(s), 5)
        if kind == 6:
            return choice(self.condition(depth - 1), a, b) if pick((0, 1)) else infix(pick(("=", "!=")), a, b)
        return infix(pick(("&", "|", "&", "|", "=>", "<=>")), a, b)

    def law(self):
        one, kind = literal("1"), self.random.randrange(5)
        if kind < 3:
            return [literal(text) for text in (("1",), ("0.25", "0.75"), ("0.7", "0.2", "0.1"))[kind]]
        chance = infix("*", call("mod", rounded("floor", self.number(2)), literal("11")), literal("0.1"))
        if kind == 4:
            chance = call("max", literal("0"), call("min", one, infix("/", self.number(2), literal("7"))))
        return [chance, infix("-", one, chance)]

    def update(self, variable):
        if variable == "b":
            return self.condition(2)
        value, (low, high) = self.number(2), RANGES[variable]
        if self.random.random() < 0.03:  # It may leave the range, or be no integer.
            return value
        value = rounded(self.random.choice(("floor", "ceil", "round")), value)
        return infix("-", call("mod", value, literal(str(high - low + 1))), literal(str(-low)))


class Model:
    """Two modules that share the action `go`, with a constant, a formula, a label and a condition."""

    def __init__(self, random):
        def named(text, definition, jani=None):
            return Expression(text, jani or text, definition.value)

        self.type = random.choice(("dtmc", "mdp"))
        self.constant = Draw(random, [], []).number(2)
        draw = Draw(random, [name("x"), name("y"), name("x"), named("K", self.constant)], [name("b")])
        self.formula = draw.number(2)
        draw.numbers.append(named("f", self.formula, {"op": "call", "function": "f", "args": []}))
        start = infix("=", name("x"), minus(literal("4")))
        self.initial = infix("|", infix("&", start, name("b")), draw.condition(2))
        self.modules = [
            [
                (
                    random.choice(("", "", "go")),
                    draw.condition(2),
                    [(p, {v: draw.update(v) for v in own}) for p in draw.law()],
                )
                for _ in range(2)
            ]
            for own in (("x",), ("y", "b"))
        ]
        self.label = draw.condition(2)
        draw.conditions.append(named('"l"', self.label))
        draw.numbers.pop()  # JANI has no formulas for `unsafe` to use.
        self.unsafe = draw.condition(3)

    def prism(self):
        lines = [self.type, f"const double K = {self.constant.prism};", f"formula f = {self.formula.prism};"]
        for index, variables in enumerate(("x : [-6..6];", "y : [-3..4]; b : bool;")):
            lines += [f"module m{index}", variables]
            for action, guard, branches in self.modules[index]:
                parts = [
                    f"{p.within(9)} : " + " & ".join(f"({v}'={e.prism})" for v, e in update.items())
                    for p, update in branches
                ]
                lines.append(f"[{action}] {guard.prism} -> {' + '.join(parts)};")
            lines.append("endmodule")
        return "\n".join([*lines, f'label "l" = {self.label.prism};', f"init {self.initial.prism} endinit"])

    def jani(self):
        def edge(action, guard, branches):
            ends = [
                {"location": "at", "probability": {"exp": p.jani}}
                | {"assignments": [{"ref": v, "value": e.jani} for v, e in update.items()]}
                for p, update in branches
            ]
            return {"location": "at", "guard": {"exp": guard.jani}, "destinations": ends} | (
                {"action": action} if action else {}
            )

        automata = [
            {
                "name": f"m{i}",
                "locations": [{"name": "at"}],
                "initial-locations": ["at"],
                "edges": [edge(*c) for c in module],
            }
            for i, module in enumerate(self.modules)
        ]
        automata[0]["locations"][0]["transient-values"] = [{"ref": "l", "value": self.label.jani}]
        variables = [
            {"name": v, "type": {"kind": "bounded", "base": "int", "lower-bound": low, "upper-bound": high}}
            for v, (low, high) in RANGES.items()
        ]
        variables += [
            {"name": "b", "type": "bool"},
            {"name": "l", "type": "bool", "transient": True, "initial-value": False},
        ]
        sync = ["go" if any(action for action, _, _ in module) else None for module in self.modules]
        model = {
            "jani-version": 1,
            "name": "random",
            "type": self.type,
            "features": ["derived-operators", "functions"],
            "actions": [{"name": "go"}],
            "constants": [{"name": "K", "type": "real", "value": self.constant.jani}],
            "functions": [{"name": "f", "type": "real", "parameters": [], "body": self.formula.jani}],
            "variables": variables,
            "restrict-initial": {"exp": self.initial.jani},
            "automata": automata,
            "system": {
                "elements": [{"automaton": "m0"}, {"automaton": "m1"}],
                "syncs": [{"synchronise": sync, "result": "go"}] * any(sync),
            },
        }
        return json.dumps(model, ensure_ascii=False)

    def explored(self):
        """The laws of each reachable state, and the initial and unsafe states, unless undefined."""
        everything = itertools.product(range(-6, 7), range(-3, 5), (False, True))
        initial = [each for each in everything if self.initial.value(dict(zip("xyb", each, strict=True)))]
        laws, waiting = {}, list(initial)
        stops = '"' not in self.unsafe.prism or self.unsafe.prism == '"l"'  # Play ends at an unsafe state.
        while waiting:
            if (state := waiting.pop()) not in laws:
                values = dict(zip("xyb", state, strict=True))
                laws[state] = (not (stops and self.unsafe.value(values)) and self._laws(values)) or [
                    {state: 1}
                ]
                waiting += [successor for law in laws[state] for successor in law]
        return (
            laws,
            initial,
            [each for each in laws if self.unsafe.value(dict(zip("xyb", each, strict=True)))],
        )

    def _laws(self, state):
        alone = [[c] for module in self.modules for c in module if not c[0]]
        sharing = [shared for module in self.modules if (shared := [c for c in module if c[0]])]
        laws = []
        for group in alone + (list(itertools.product(*sharing)) if sharing else []):
            if either(state, *[lambda s, guard=guard: not guard.value(s) for _, guard, _ in group]):
                continue
            laws.append(law := {})
            for branches in itertools.product(*[branches for _, _, branches in group]):
                if chance := math.prod([p.value(state) for p, _ in branches]):
                    after = state | {v: e.value(state) for _, update in branches for v, e in update.items()}
                    if any(after[v] not in range(low, high + 1) for v, (low, high) in RANGES.items()):
                        raise UndefinedError
                    law[key] = law.get(key := tuple(after.values()), 0) + chance
        if self.type == "mdp" or not laws:
            return laws
        return [{to: sum(law.get(to, 0) for law in laws) / len(laws) for to in set().union(*laws)}]


def as_drn(kind, laws, initial, labels):
    number = {state: index for index, state in enumerate(laws)}
    lines = [f"@type: {kind.upper()}", "@parameters", "", "@reward_models", "", "@nr_states", len(laws)]
    lines += ["@nr_choices", sum(map(len, laws.values())), "@model"]
    for state, choices in laws.items():
        names = [label for label, states in ({"init": initial} | labels).items() if state in states]
        lines.append(" ".join(["state", str(number[state]), *names]))
        for action, law in enumerate(choices):
            lines += [f"\taction {action}", *(f"\t\t{number[to]} : {float(p)!r}" for to, p in law.items())]
    return "\n".join(map(str, lines)) + "\n"


def laws_of(graph):
    laws = {state: [] for state in range(graph.num_states)}
    for state, start, stop in zip(graph.row_state, graph.row_start, graph.row_start[1:], strict=False):
        laws[state].append(dict(zip(graph.successor[start:stop], graph.probability[start:stop], strict=True)))
    return laws, graph.initial, graph.unsafe


def summary(laws, initial, unsafe):
    """A number for each state that does not depend on how states are numbered, but on all else."""
    initial, unsafe = set(initial), set(unsafe)
    own = values = {state: 1 + (state in initial) + 2.3 * (state in unsafe) for state in laws}
    for _ in range(3):
        values = {
            state: own[state]
            + sum(math.sqrt(len(law) + sum(p * values[to] for to, p in law.items())) for law in choices)
            for state, choices in laws.items()
        }
    return sorted(values.values())
