"""The `rl4text` command. Each subcommand imports what it needs, and yields the lines of its result."""

import argparse
import importlib.metadata
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

from rl4text.errors import RunError, UsageError, printable
from rl4text.support.command import exit_status
from rl4text.support.garbage import without_collection
from rl4text.support.storage import json_line

Command = Callable[[argparse.Namespace], Iterable[str]]


def demo(arguments: argparse.Namespace) -> Iterator[str]:
    """Teach distilgpt2 to write positive reviews. Needs no file."""
    from rl4text.experiment.config.source import ConfigSource
    from rl4text.experiment.demo import CONFIG, before_and_after
    from rl4text.experiment.run.runner import run

    _, folder = run(ConfigSource(CONFIG, arguments.overrides), resume=arguments.resume)
    yield from before_and_after(folder.path)


def train(arguments: argparse.Namespace) -> Iterator[str]:
    """Run the experiment in a YAML file, and print its folder."""
    from rl4text.experiment.checks.dry_run import describe
    from rl4text.experiment.config.source import ConfigSource
    from rl4text.experiment.folder.origin import Stored
    from rl4text.experiment.folder.run_folder import RunFolder
    from rl4text.experiment.run.runner import run

    source = ConfigSource(arguments.config, arguments.overrides)
    if arguments.dry_run:
        if arguments.resume:
            source = source.continuing(Stored.read(RunFolder.to_resume(source.output, source.name).path))
        with source.locating_errors():
            yield from describe(source, resume=arguments.resume)
    else:
        yield str(run(source, resume=arguments.resume)[1].path)


def sweep(arguments: argparse.Namespace) -> Iterator[str]:
    """Train each combination of values and seeds, resuming any unfinished runs, and write one report."""
    from rl4text.experiment.sweep.processes import sweep

    yield from map(str, sweep(arguments.config, arguments.overrides, arguments.seeds, arguments.jobs))


def evaluate(arguments: argparse.Namespace) -> Iterator[str]:
    """Print a model's rewards and metrics on the held-out data, as one JSON object."""
    from rl4text.experiment.commands.evaluate import evaluate_with

    yield json_line(evaluate_with(arguments.config, arguments.overrides, {}))


def generate(arguments: argparse.Namespace) -> Iterator[str]:
    """Print a completion for each prompt, or for each line of standard input. On a terminal, chat."""
    from rl4text.experiment.commands.prompting import read_arguments

    settings, prompts = read_arguments(arguments.model, arguments.overrides)

    with without_collection():  # torch loads only once the keys have passed.
        from rl4text.experiment.commands.generate import completions

    for prompt, text in completions(settings, prompts, arguments.n):
        yield json_line({"input": prompt, "output": text}) if arguments.jsonl else printable(text)


def export(arguments: argparse.Namespace) -> Iterator[str]:
    """Write one of a run's checkpoints as a model with its card, and push it if asked."""
    from rl4text.experiment.commands.export import export

    yield from export(arguments.run, arguments.folder, arguments.step, arguments.push, arguments.dtype)


def score(arguments: argparse.Namespace) -> Iterator[str]:
    """Score each row's output, given its input and ground truth (gts), and print a JSON line for each."""
    from rl4text.experiment.commands.score_file import score_file
    from rl4text.experiment.config.source import key_and_value
    from rl4text.rewards import RewardPool, load_reward
    from rl4text.rewards.scoring import explain

    reward = load_reward(arguments.reward, **dict(map(key_and_value, arguments.arg)))
    pool = RewardPool(
        reward,
        n_workers=arguments.workers,
        timeout=arguments.timeout,
        backend=arguments.backend,
        address=arguments.address,
        scope=arguments.scope,
    )
    n_rows = n_failed = 0
    for n_rows, (completion, result) in enumerate(score_file(arguments.file, pool), 1):
        n_failed += result.error is not None
        if result.error is not None and n_failed == 1:
            print(f"The reward failed on row {n_rows}. {explain(completion, result)}", file=sys.stderr)
        yield json_line({"score": result.value, "error": result.error, "extras": result.extras})
    if n_failed == n_rows:
        raise RunError("The reward failed on every row.")
    if n_failed:
        print(f"The reward failed on {n_failed} of {n_rows} rows.", file=sys.stderr)


def report(arguments: argparse.Namespace) -> Iterator[str]:
    """Compare runs or sweeps in one report.html, which is written to the first folder."""
    from rl4text.experiment.report import write_report
    from rl4text.experiment.report.watch import watch_report

    yield from map(str, watch_report(arguments.runs) if arguments.watch else [write_report(arguments.runs)])


def convert(arguments: argparse.Namespace) -> Iterator[str]:
    """Print an RL4LMs config in rl4text's form."""
    from rl4text.experiment.config import yaml_file
    from rl4text.experiment.config.source import ConfigSource

    source = ConfigSource(arguments.config)
    source.config  # noqa: B018  This checks it.
    if source.converted is None:
        raise UsageError(f"{arguments.config} is already in rl4text's form.")
    yield yaml_file.dump(source.converted).rstrip()


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"should be a whole number of at least 1, not {text!r}")
    return int(text)


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("rl4text", description="Train language models on any reward you can write.")
    parser.add_argument("--version", action="version", version=importlib.metadata.version("rl4text"))
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def add(name: str, command: Command) -> argparse.ArgumentParser:
        subparser = commands.add_parser(name, help=command.__doc__, description=command.__doc__)
        subparser.set_defaults(command=command)
        if command in (train, sweep, evaluate, convert):
            or_run = "a config, or a run's folder to evaluate its trained model" if command is evaluate else None
            subparser.add_argument("config", metavar="CONFIG", help=or_run)
        if command in (demo, train, evaluate):
            subparser.add_argument("overrides", nargs="*", default=[], metavar="key=value", help="as in run.seed=1")
        if command in (demo, train):
            subparser.add_argument("--resume", action="store_true", help="continue from the last checkpoint, if any")
        return subparser

    add("demo", demo)
    add("train", train).add_argument("--dry-run", action="store_true", help="check everything, and train nothing")
    sweeping = add("sweep", sweep)
    sweeping.add_argument("overrides", nargs="*", default=[], metavar="key=[a,b]", help="values to try, or key=value")
    sweeping.add_argument("--seeds", type=_count, metavar="N", help="how many seeds, starting at run.seed; default: 1")
    sweeping.add_argument("--jobs", type=_count, default=1, metavar="N", help="runs at a time; default: 1")
    add("eval", evaluate)
    generating = add("generate", generate)
    generating.add_argument("model", metavar="MODEL", help="a model's name, or a run, checkpoint or adapter")
    generating.add_argument(
        "overrides", nargs="*", default=[], metavar="PROMPT", help="a prompt, or an override such as sampling.top_p=0.9"
    )
    generating.add_argument("-n", type=int, default=1, help="completions for each prompt (default: 1)")
    generating.add_argument("--jsonl", action="store_true", help="print a JSON line of input and output for each")
    exporting = add("export", export)
    exporting.add_argument("run", type=Path, metavar="RUN")
    exporting.add_argument("folder", type=Path, metavar="FOLDER", help="where to write it; must be new or empty")
    exporting.add_argument("--step", default="best", metavar="N|best|last", help="default: best")
    exporting.add_argument(
        "--dtype", default="float32", choices=["float32", "bfloat16", "float16"], help="default: float32"
    )
    exporting.add_argument("--push", metavar="REPO", help="upload it to the Hugging Face hub; a new repo is private")
    scoring = add("score", score)
    scoring.add_argument("file", metavar="FILE", help="a data file, or - for JSON Lines on standard input")
    scoring.add_argument("--reward", required=True, metavar="ID", help="a built-in, file.py:name or module:name")
    scoring.add_argument("--arg", action="append", default=[], metavar="key=value", help="an argument of the reward")
    scoring.add_argument("--workers", type=int, default=2, metavar="N", help="default: 2")
    scoring.add_argument(
        "--timeout", type=float, default=30, metavar="S", help="seconds for one call of the reward; default: 30"
    )
    scoring.add_argument(
        "--scope", choices=["completion", "group", "iteration"], help="which rows go to one call of the reward"
    )
    scoring.add_argument("--backend", default="process", help="process (the default) or ray")
    scoring.add_argument("--address", metavar="HOST:PORT", help="a Ray cluster to join; default: start Ray here")
    reporting = add("report", report)
    reporting.add_argument("runs", nargs="+", type=Path, metavar="RUN")
    reporting.add_argument("--watch", action="store_true", help="keep the page current until the runs end")
    add("convert", convert)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Returns the exit status: 2 for a mistake of the user's, and 1 for a run that failed."""
    parser = make_parser()
    arguments, rest = parser.parse_known_args(argv)
    if rest and (not hasattr(arguments, "overrides") or any(word.startswith("-") for word in rest)):
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    if rest:  # Overrides that follow a flag.
        arguments.overrides = [*arguments.overrides, *rest]
    return exit_status(lambda: arguments.command(arguments))
