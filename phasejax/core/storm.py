"""Reads a PRISM, JANI, DRN or UMB file through stormpy, as the edge arrays of a graph."""

import codecs
import hashlib
import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from phasejax.core import checks, edges
from phasejax.core.binding import Binding

_FORMATS = {".prism": "PRISM", ".pm": "PRISM", ".nm": "PRISM", ".jani": "JANI", ".drn": "DRN", ".umb": "UMB"}


def read(
    path: str | os.PathLike[str], unsafe: str, constants: Mapping[str, Any], chooser: str
) -> tuple[dict[str, Any], Binding]:
    """The arguments of `Graph.from_edges`, and a binding to the file's contents and this reading of them."""
    path, chooser = Path(path), checks.choice("chooser", chooser, ("agent", "opponent"))
    if not isinstance(unsafe, str) or not unsafe.strip():
        raise ValueError(f"unsafe must be a label or a condition on the model's variables, not {unsafe!r}")
    with path.open("rb") as file:
        if file.peek().startswith(codecs.BOM_UTF8):
            raise ValueError(
                f"{path} starts with a byte-order mark, which Storm cannot read; save it without"
            )
        contents = hashlib.file_digest(file, "sha256").hexdigest()
    if (kind := _FORMATS.get(path.suffix.lower())) is None:
        raise ValueError(f"{path}: the name of a model file must end in one of {', '.join(_FORMATS)}")
    try:
        import stormpy
    except ModuleNotFoundError:
        raise ModuleNotFoundError(
            "reading a model file needs stormpy: pip install 'phasejax[storm]'"
        ) from None
    given = {name: _spelled(value) for name, value in constants.items()}
    # Storm logs to standard output, where it would spoil a program's own output. Its exceptions say as much.
    level = stormpy.developer.get_log_level()
    stormpy.developer.set_log_level(stormpy.developer.LogLevel.OFF)
    try:
        model, marked = _build(stormpy, path, kind, unsafe.strip(), given)
    except (RuntimeError, ValueError, stormpy.exceptions.StormError) as error:
        raise ValueError(f"{path}: {str(error).strip()}") from None
    finally:
        stormpy.developer.set_log_level(level)
    parameters = {"sha256": contents, "unsafe": unsafe, "constants": given, "chooser": chooser}
    binding = Binding(
        name=f"{kind} model", version=1, player=0, parameters=json.dumps(parameters, sort_keys=True)
    )
    return _arrays(model, chooser) | {"unsafe": marked}, binding


def _spelled(value: Any) -> str:
    return str(value).lower() if isinstance(value, bool | np.bool_) else str(value)


def _build(
    stormpy: Any, path: Path, kind: str, unsafe: str, constants: dict[str, str]
) -> tuple[Any, np.ndarray]:
    if kind in ("DRN", "UMB"):
        if constants:
            raise ValueError(f"a {kind} file lists its states, so it has no constants to set")
        model = (stormpy.build_model_from_drn if kind == "DRN" else stormpy.build_model_from_umb)(path)
        _check_type(model)
        formula = _formula(stormpy, unsafe, None, set(model.labeling.get_labels()))
    else:
        program = (
            stormpy.parse_prism_program(path, simplify=False)
            if kind == "PRISM"
            else stormpy.parse_jani_model(path)[0]
        )
        _check_type(program)
        program = _instantiated(stormpy, program, constants)
        if kind == "PRISM":
            labels = {label.name for label in program.labels}
        else:
            labels = {v.name for v in program.global_variables if v.is_transient}
        formula = _formula(stormpy, unsafe, program, labels | {"init", "deadlock"})
        model = _explored(stormpy, program, formula)
    edges.check_size(states=model.nr_states, edges=model.nr_transitions)
    if "init" not in model.labeling.get_labels():
        raise ValueError("no state is labelled init, so the model has no initial state")
    truth = stormpy.model_checking(model, formula)
    return model, np.fromiter(truth.get_truth_values_vector(), np.int64)


def _explored(stormpy: Any, program: Any, formula: Any) -> Any:
    checked, unchecked = stormpy.BuilderOptions([formula]), stormpy.BuilderOptions([formula])
    checked.set_exploration_checks()
    # Storm stops exploring at the limit, so a model that is too large, or infinite, is never built whole.
    exploring = stormpy.developer.ExplicitModelBuilderOptions[float]()
    exploring.exploration_state_limit = edges.MAX_STATES + 1
    description = stormpy.io.SymbolicModelDescription(program)
    builder = stormpy.developer.make_explicit_model_builder[float]
    try:
        return builder(description, checked, None, exploring).build()
    except (RuntimeError, stormpy.exceptions.StormError) as error:
        if "actually sum to 1)" not in str(error):
            raise
    # Storm wants a sum of exactly 1, which 0.7 + 0.2 + 0.1 is only in rationals. The checks cannot be left
    # out, for a variable that leaves its range would then wrap around.
    model = builder(description, unchecked, None, exploring).build()
    edges.check_size(states=model.nr_states, edges=model.nr_transitions)
    stormpy.build_model[stormpy.Rational](program, options=checked)
    return model


def _check_type(model: Any) -> None:
    if (name := model.model_type.name) not in ("DTMC", "MDP"):
        raise ValueError(f"the model is a {name}, and only a DTMC or an MDP can be certified")


def _instantiated(stormpy: Any, program: Any, constants: dict[str, str]) -> Any:
    open_names = [constant.name for constant in program.constants if not constant.defined]
    if unknown := constants.keys() - set(open_names):
        raise ValueError(
            f"{min(unknown)!r} is not an open constant; the model has {', '.join(open_names) or 'none'}"
        )
    if missing := [name for name in open_names if name not in constants]:
        raise ValueError(f"the model needs a value for each of its constants: {', '.join(missing)}")
    return stormpy.instantiate_constants(program, ",".join(f"{k}={v}" for k, v in constants.items()))[0]


def _formula(stormpy: Any, unsafe: str, program: Any, labels: set[str]) -> Any:
    text = f'"{unsafe}"' if unsafe in labels else unsafe
    # Storm would settle an operator such as P>0.5 [F x=1] by a method that is not sound, and drop a filter.
    if re.search(r"\[|\bfilter\s*\(", text):
        raise ValueError(f"unsafe={unsafe!r} is a property; give a label or a condition on one state")
    for label in re.findall(r'"([^"]*)"', text):
        checks.choice("label", label, sorted(labels))
    try:
        return stormpy.parse_property(text, program)
    except (RuntimeError, ValueError, stormpy.exceptions.StormError) as error:
        raise ValueError(
            f"unsafe={unsafe!r} is an unknown label, or not a condition on the model's variables. The labels "
            f"are: {', '.join(sorted(labels))}. Storm says: {error}"
        ) from None


def _arrays(model: Any, chooser: str) -> dict[str, Any]:
    matrix = model.transition_matrix
    successor = np.fromiter((entry.column for entry in matrix), np.int64, matrix.nr_entries)
    probability = np.fromiter((entry.value for entry in matrix), float, matrix.nr_entries)
    width = np.fromiter((len(matrix.get_row(row)) for row in range(matrix.nr_rows)), np.int64, matrix.nr_rows)
    if model.is_nondeterministic_model:
        first = np.array(model.nondeterministic_choice_indices)
    else:
        first = np.arange(model.nr_states + 1)
    state = np.arange(model.nr_states).repeat(np.diff(first))
    if not width.all():
        raise ValueError(
            f"state {state[width.argmin()]}: a choice has no successor, so its probability mass is 0"
        )
    choice = (np.arange(matrix.nr_rows) - first[state]).repeat(width)
    return {
        "state": state.repeat(width),
        "action": choice if chooser == "agent" else 0,
        "opponent": 0 if chooser == "agent" else choice,
        "successor": successor,
        "probability": probability,
        "initial": list(model.initial_states),
        "num_states": model.nr_states,
    }
