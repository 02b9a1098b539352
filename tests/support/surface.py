"""Describes what users can write against: Python names, command-line flags, Helm values and metric names."""

import ast
import dataclasses
import importlib
import inspect
import json
from pathlib import Path

from ruamel.yaml import YAML

ROOT = Path(__file__).parents[2]
CHART = ROOT / "charts/rlhf-operator"


def python_names():
    """By `module:name` or `module:Class.member`: the parameters of a callable, or None for any other value."""
    found = {}
    for file in sorted(ROOT.glob("*/rlhf_*/**/*.py")):
        parts = file.relative_to(ROOT).with_suffix("").parts[1:]
        if any(part.startswith("_") for part in parts):
            continue
        module = importlib.import_module(".".join(parts))
        for name, node in _defined(ast.parse(file.read_text(encoding="utf-8"))):
            value = getattr(module, name)
            is_definition = isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef)
            found[f"{module.__name__}:{name}"] = parameters(value) if is_definition else None
            for member, inner in _defined(node) if isinstance(node, ast.ClassDef) else ():
                is_method = isinstance(inner, ast.FunctionDef | ast.AsyncFunctionDef)
                found[f"{module.__name__}:{name}.{member}"] = parameters(getattr(value, member)) if is_method else None
    return found


def _defined(scope):
    for node in scope.body:
        match node:
            case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef():
                names = [node.name]
            case ast.Assign():
                names = [name.id for target in node.targets for name in ast.walk(target) if isinstance(name, ast.Name)]
            case ast.AnnAssign():
                names = [node.target.id]
            case ast.ImportFrom():  # `import x as x` offers the name on purpose
                names = [alias.name for alias in node.names if alias.asname == alias.name]
            case _:
                names = []
        yield from ((name, node) for name in names if not name.startswith("_"))


def parameters(value):
    """Such as ["self", "step", "keep=", "*", "limit=", "**options"], where = marks a default. None if not callable."""
    try:
        signature = inspect.signature(value)
    except (TypeError, ValueError):
        return None
    listed = []
    for parameter in signature.parameters.values():
        if parameter.kind is parameter.KEYWORD_ONLY and not any(name.startswith("*") for name in listed):
            listed.append("*")
        stars = {parameter.VAR_POSITIONAL: "*", parameter.VAR_KEYWORD: "**"}.get(parameter.kind, "")
        listed.append(stars + parameter.name + ("" if parameter.default is parameter.empty else "="))
    return listed


def has_member(owner, name):
    fields = [field.name for field in dataclasses.fields(owner)] if dataclasses.is_dataclass(owner) else []
    annotated = (field for base in getattr(owner, "__mro__", ()) for field in vars(base).get("__annotations__", ()))
    return hasattr(owner, name) or name in fields or name in annotated


def command_line():
    """By command: its arguments in order, and every spelling of its options, each with whether it is required."""
    import typer

    from rlhf_cli.main import app

    root = typer.main.get_command(app)
    return {
        name: {
            "arguments": [item.required for item in command.params if item.param_type_name == "argument"],
            "options": {
                flag: item.required
                for item in command.params
                if item.param_type_name == "option"
                for flag in item.opts + item.secondary_opts
            },
        }
        for name, command in {"": root, **root.commands}.items()
    }


def helm_values():
    """The dotted path of every value that values.yaml sets or its schema names."""

    def of_values(values, prefix=""):
        for name, value in values.items():
            yield prefix + name
            yield from of_values(value, f"{prefix}{name}.") if isinstance(value, dict) else ()

    def of_schema(schema, prefix=""):
        for name, inner in schema.get("properties", {}).items():
            yield prefix + name
            yield from of_schema(inner, f"{prefix}{name}.")

    values = YAML(typ="safe").load(CHART / "values.yaml")
    return sorted({*of_values(values), *of_schema(json.loads((CHART / "values.schema.json").read_bytes()))})


def operator_series():
    from rlhf_operator.runtime.telemetry import Telemetry

    return sorted(family.name for family in Telemetry().registry.collect() if family.name.startswith("rlhf_"))


def trainer_metrics(base):
    """Trains every phase, with every option on, in `base`. Gives the Prometheus name of each metric that it logs."""
    import harness
    import tiny
    from resuming import every_option
    from rlhf_api.metrics import prometheus_name

    tiny.write_model(base / "model")
    spec = every_option(base, steps=2) | {"phases": ["sft", "dpo", "reward", "ppo", "evaluate"]}
    spec["dpo"] = {"maxSteps": 2}
    grpo = {"advantage": "grpo", "critic": None, "rewards": spec["ppo"]["rewards"][1:]}
    runs = [
        harness.train(base, "ppo", **spec),
        harness.train(base, "grpo", **harness.merged(spec, {"phases": ["ppo"], "ppo": grpo})),
    ]
    names = set()
    for run in runs:
        for phase in ("prepare", *run.prepared.spec.phases):
            steps = run.metrics(phase) if run.folder(phase).metrics.exists() else []
            names |= {prometheus_name(phase, name) for logged in (run.result(phase).metrics, *steps) for name in logged}
    # It is there only where the reward has risen.
    return sorted(names - {"rlhf_evaluate_length_share"})
