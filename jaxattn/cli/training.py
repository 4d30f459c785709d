"""The commands that train."""

import json
import shlex
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import jaxattn
from jaxattn.cli import arguments as arg
from jaxattn.cli.conclusion import Conclusion
from jaxattn.cli.working import working
from jaxattn.errors import InputError

if TYPE_CHECKING:
    from jaxattn.runs.submit import Submission

ShardOption = Annotated[
    str | None, typer.Option(metavar="I/N", help="Train one of N shares of the groups.")
]
SlurmOption = Annotated[
    str | None,
    typer.Option(metavar="'KEY=VALUE ...'", help="Submit an array job, as in 'jobs=8 time=60'."),
]


def run(
    settings: Annotated[str, typer.Argument(metavar="PRESET|FILE")],
    assignments: arg.Assignments = None,
    out: Annotated[Path | None, typer.Option(help="By default, checkpoints/NAME.")] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only say what it needs.")] = False,
    shard: ShardOption = None,
    slurm: SlurmOption = None,
    distributed: Annotated[
        bool, typer.Option("--distributed", help="Join the other hosts, through jax.distributed.")
    ] = False,
    report: arg.Report = True,
    tensorboard: arg.TensorBoard = False,
    wandb: arg.Wandb = False,
    as_json: arg.Json = False,
) -> None:
    """Train a sweep from a preset, a settings file or a file of data. Repeat it to resume."""
    from jaxattn.cli import run_tables
    from jaxattn.runs.sources import read_source
    from jaxattn.store.shards import Shard

    # Bad input is refused before JAX loads.
    overrides = arg.read_settings(assignments)
    source = read_source(settings, overrides)
    share = Shard.read(shard)
    if slurm is not None and (shard is not None or distributed):
        raise InputError("--slurm gives each job its shard. Drop --shard and --distributed.")
    if slurm is not None and not dry_run:
        options = _slurm_options(slurm)
        with working():
            queued = jaxattn.submit(
                settings, overrides, out, slurm=options, tensorboard=tensorboard, wandb=wandb
            )
        _print_submission(queued, as_json)
        return
    conclusion = Conclusion() if not dry_run and shard is None else None
    from jaxattn.runs.execute import execute
    from jaxattn.runs.prepare import prepare
    from jaxattn.runs.run import open_planned
    from jaxattn.runs.train import plan
    from jaxattn.training.plans.hosts import join_other_hosts
    from jaxattn.training.plans.slurm_options import read_slurm_options

    read_slurm_options(_slurm_options(slurm or ""))  # A dry run checks them too.
    with working():
        is_first_host = not distributed or join_other_hosts() == 0
        planned = plan(source, overrides, out, share, progress=True)
        if dry_run:
            estimate = prepare(planned, progress=True).estimate
        else:
            estimate = execute(planned, progress=True, tensorboard=tensorboard, wandb=wandb)
    summary = asdict(estimate) | {"out": str(planned.folder.path)}
    if conclusion and is_first_host:
        conclusion.show(open_planned(planned), summary, report, as_json)
    elif as_json:
        print(json.dumps(summary))
    elif dry_run:
        run_tables.print_estimate(estimate)
    else:
        command = _report_command(planned.folder.path)
        print(f"Shard {planned.shard} is done. When all are: {command}")


def _slurm_options(text: str) -> dict[str, Any]:
    """A word without a value is a flag, such as `exclusive`."""
    try:
        words = shlex.split(text)
    except ValueError as error:
        raise InputError(f"--slurm: {error}. Write it as in 'partition=gpu time=60'.") from None
    options: dict[str, Any] = {}
    for word in words:
        key, equals, value = word.partition("=")
        options[key] = value if equals else True
    return options


def _print_submission(queued: "Submission", as_json: bool) -> None:
    if as_json:
        print(json.dumps(asdict(queued), default=str))
        return
    print(f"Submitted Slurm job {queued.job}: members {queued.members}, jobs {queued.jobs}.")
    print(f"Logs: {queued.logs}")
    print(f"Once it has begun: {_report_command(queued.out)}")


def _report_command(path: Path) -> str:
    return shlex.join(["jaxattn", "report", str(path)])


def presets(name: Annotated[str | None, typer.Argument(metavar="[NAME]")] = None) -> None:
    """List the presets, or print one as editable YAML."""
    from jaxattn.runs import sources

    if name:
        print(sources.preset_path(name).read_text(encoding="utf-8"), end="")
        return
    for preset, text in sources.presets().items():
        description = text.splitlines()[0].lstrip("# ")
        print(f"{preset:<20}{description}")


def fork(
    path: arg.RunPath,
    out: Annotated[Path, typer.Option(help="The new run's folder.")],
    assignments: arg.Assignments = None,
    step: Annotated[
        str | None,
        typer.Option(
            metavar="N", help="Where to restart, as in 300, heuristic_end+20 or 0,50,150."
        ),
    ] = None,
    arms: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Named changes, to train beside a control.")
    ] = None,
    repeats: Annotated[
        int | None, typer.Option(metavar="N", help="Train each arm N times, on fresh batches.")
    ] = None,
    members: arg.Members = None,
    shard: ShardOption = None,
    slurm: SlurmOption = None,
    inexact: arg.Inexact = False,
    trust_code: arg.TrustCode = False,
    report: arg.Report = True,
    tensorboard: arg.TensorBoard = False,
    wandb: arg.Wandb = False,
    as_json: arg.Json = False,
) -> None:
    """Restart from any step, with the optimiser state, under changed settings or in arms."""
    from jaxattn.runs.forking.arms_file import read_arms

    if slurm is not None and shard is not None:
        raise InputError("--slurm gives each job its shard. Drop --shard.")
    request = read_arms(arms) if arms else {}
    if step is not None:
        arg.require_no_thousands("--step", step)
        request["step"] = step.split(",")
    if repeats is not None:
        request["repeats"] = repeats
    if request.get("step") is None:
        raise InputError("Say where to fork, as in --step 300 or --step heuristic_end.")
    request |= {
        "overrides": arg.read_settings(assignments),
        "out": out,
        "members": arg.read_members(members),
        "exact": arg.exactness(inexact),
        "tensorboard": tensorboard,
        "wandb": wandb,
    }
    if slurm is not None:
        with working():
            parent = jaxattn.open_run(path, trust_code=trust_code)
            queued = parent.submit_fork(**request, slurm=_slurm_options(slurm))
        _print_submission(queued, as_json)
        return

    conclusion = Conclusion() if shard is None else None
    with working():
        child = jaxattn.open_run(path, trust_code=trust_code).fork(**request, shard=shard)
    summary = {"settings": child.settings, "members": len(child.members), "out": str(child.path)}
    if conclusion:
        conclusion.show(child, summary, report, as_json)
    elif as_json:
        print(json.dumps(summary))
    else:
        print(f"Shard {shard} is done. When all are: {_report_command(child.path)}")
