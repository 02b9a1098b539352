"""The `rlhf` command: its arguments, and the exit code for each way that it can end."""

import shlex
import sys
from importlib.metadata import version
from pathlib import Path
from typing import Annotated

import typer

from rlhf_api.crd import REUSES_ITSELF
from rlhf_api.manifest import load_job
from rlhf_api.outcomes import InvalidSpec, PhaseError
from rlhf_api.pipeline import phase_order
from rlhf_api.spec import Job, PhaseName
from rlhf_cli.errors import BAD_INPUT, CommandError
from rlhf_cli.inspection import USUAL_GPU_GIB, print_findings
from rlhf_cli.kubectl import Kubectl
from rlhf_cli.local import prepare_job, run_job
from rlhf_cli.pod_logs import show_logs
from rlhf_cli.render import render_yaml
from rlhf_cli.report import make_report
from rlhf_cli.scaffold import MANIFEST_NAME, write_starter
from rlhf_cli.status import show_status
from rlhf_cli.terminal import console, say, warn
from rlhf_cli.transfer import copy
from rlhf_operator.settings import OperatorSettings

app = typer.Typer(
    help="One RLHFJob manifest to an aligned language model, here or on Kubernetes.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)

_CHART_DEFAULTS = OperatorSettings()

Manifest = Annotated[Path, typer.Argument(metavar="FILE", help="A YAML file that holds one RLHFJob.")]
Output = Annotated[Path, typer.Option("--output", "-o", metavar="DIR", help="Results go to DIR/<job name>.")]
Processes = Annotated[
    int | None, typer.Option(min=1, max=64, metavar="N", help="Ranks to train with. Default: as spec.compute asks.")
]
JobName = Annotated[str, typer.Argument(metavar="NAME", help="An RLHFJob on the cluster.")]
Namespace = Annotated[str | None, typer.Option("--namespace", "-n", metavar="NAME", help="Default: kubectl's.")]
Context = Annotated[str | None, typer.Option(metavar="NAME", help="A kubeconfig context. Default: the current one.")]


def _load(file: Path) -> Job:
    job = load_job(file)
    if job.spec.reuse_from == job.name:
        raise InvalidSpec(f"{file}: {REUSES_ITSELF}")
    return job


def _print_version(asked: bool) -> None:
    if asked:
        say(f"rlhf {version('rlhf-operator')}")
        raise typer.Exit


@app.callback()
def _global_options(
    _version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version and exit.")
    ] = False,
) -> None:
    pass


@app.command()
def init(
    folder: Annotated[Path, typer.Argument(metavar="[DIR]", help="Where to write.")] = Path(),
    data: Annotated[str | None, typer.Option(metavar="PATH", help="Your own pairs, in place of the sample.")] = None,
) -> None:
    """Write a starter job.yaml, and synthetic sample data or a reference to yours.

    A file that is already there is never overwritten.
    """
    for path, written in write_starter(folder, data):
        say(f"Wrote {path}" if written else f"Kept {path}, which is already there")
    say(f"Next: rlhf run {shlex.quote(str(folder / MANIFEST_NAME))}")


@app.command()
def validate(file: Manifest) -> None:
    """Check a manifest, offline and without torch.

    Models and data are not opened: the prepare phase checks those.
    """
    job = _load(file)
    say(f"{file} is valid: RLHFJob {job.name} runs {', '.join(phase_order(job.spec))}.")


@app.command()
def render(
    file: Manifest,
    trainer_image: Annotated[
        str, typer.Option(metavar="IMAGE", help="The chart's trainerImage, used unless spec.image is set.")
    ] = _CHART_DEFAULTS.trainer_image,
    node_pool_label: Annotated[
        str, typer.Option(metavar="LABEL", help="The node label that compute.nodePool is matched against.")
    ] = _CHART_DEFAULTS.node_pool_label,
) -> None:
    """Print the objects that the operator would create."""
    if not trainer_image or not node_pool_label:
        raise CommandError("--trainer-image and --node-pool-label cannot be empty")
    settings = OperatorSettings(trainer_image=trainer_image, node_pool_label=node_pool_label)
    sys.stdout.write(render_yaml(_load(file), settings))


@app.command()
def inspect(
    file: Manifest,
    output: Output = Path("runs"),
    processes: Processes = None,
    gpu_memory: Annotated[
        float | None,
        typer.Option(
            min=0.1, metavar="GIB", help=f"Of each device. Default: {USUAL_GPU_GIB}; on CPUs, this machine's."
        ),
    ] = None,
) -> None:
    """Show what is in a job's data, and the memory that each phase needs.

    It runs the prepare phase, which `rlhf run` then need not repeat.
    """
    job = _load(file)
    print_findings(job.spec, prepare_job(job, file.absolute().parent, output), gpu_memory, processes)


@app.command()
def run(file: Manifest, output: Output = Path("runs"), processes: Processes = None) -> None:
    """Run a job on this machine.

    Nodes, node pool and storage are ignored. A finished phase is not run again, and a stopped one resumes.
    """
    run_job(_load(file), file.absolute().parent, output, processes)


@app.command()
def report(
    folder: Annotated[Path, typer.Argument(metavar="RUN", help="A job's run folder, such as runs/<job name>.")],
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="FILE", help="Default: RUN/report.html.")
    ] = None,
    show: Annotated[bool, typer.Option("--open", help="Show it in a browser.")] = False,
) -> None:
    """Write a run's report: one page with the verdict, curves, answers and data. The run may still be under way."""
    make_report(folder, output, show)


@app.command()
def status(
    name: JobName,
    watch: Annotated[
        bool | None, typer.Option("--watch/--no-watch", "-w", help="Follow until it ends. Default: on a terminal.")
    ] = None,
    namespace: Namespace = None,
    context: Context = None,
) -> None:
    """Show how far a job on the cluster is, or what holds it up."""
    show_status(Kubectl(namespace, context), name, console().is_interactive if watch is None else watch)


@app.command()
def logs(
    name: JobName,
    phase: Annotated[PhaseName | None, typer.Option(help="Default: the one that started last.")] = None,
    attempt: Annotated[int | None, typer.Option(min=1, metavar="N", help="Default: the latest.")] = None,
    node: Annotated[int | None, typer.Option(min=0, metavar="N", help="From 0. Default: all.")] = None,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Go on through restarts and phases.")] = False,
    namespace: Namespace = None,
    context: Context = None,
) -> None:
    """Print what the ranks of a job on the cluster have logged."""
    show_logs(Kubectl(namespace, context), name, phase=phase, attempt=attempt, node=node, follow=follow)


@app.command()
def cp(
    source: Annotated[str, typer.Argument(metavar="FROM", help="A local path, or JOB:PATH.")],
    target: Annotated[str, typer.Argument(metavar="TO", help="The other of the two.")],
    replace: Annotated[bool, typer.Option("--replace", help="Replace a folder that is already there.")] = False,
    namespace: Namespace = None,
    context: Context = None,
) -> None:
    """Copy a file or folder to or from a job's volume.

    PATH starts where the manifest's relative paths do: the model is JOB:runs/JOB/ppo/model.
    """
    copy(Kubectl(namespace, context), source, target, replace)


def main() -> None:
    try:
        app()
    except CommandError as error:
        warn(str(error))
        sys.exit(error.exit_code)
    except PhaseError as error:
        warn(f"{error.outcome}: {error}")
        sys.exit(error.outcome.exit_code)
    except OSError as error:
        if error.filename is None:
            raise
        warn(f"{error.filename}: {error.strerror}")
        sys.exit(BAD_INPUT)
