"""A config's schema. docs/configuration.md explains each key."""

from collections.abc import Callable, Mapping
from enum import Enum
from pathlib import PurePath
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, ValidationError, WrapValidator, model_validator

from rl4text.data.settings import DataSettings, Source, sources_in
from rl4text.data.sources.named import all_sources
from rl4text.envs.settings import SAMPLED_TOKENS, SourceEnv
from rl4text.models.settings import SERVER_KEYS, EvalSampling
from rl4text.rewards.mixture import RewardSettings
from rl4text.sampling.vllm.limits import check_sampling
from rl4text.support.environ import without_literal_secrets
from rl4text.support.settings import Count, IdAndArgs, Number, Positive, Section, SettingError, Share, Whole, listed
from rl4text.training.config import LearnerConfig
from rl4text.types import Sample

_SECTIONS = "model", "data", "rewards", "env", "sampling", "algorithm", "metrics", "eval", "run"
_MOST_ROWS_SAVED, _MOST_CHARACTERS_SAVED = 2000, 100_000


class EvalSettings(Section):
    sampling: EvalSampling = EvalSampling()
    """Keys that are not given are training's."""
    n: Annotated[Count, Field(le=10_000)] = 1
    limit: Count | None = None
    allow_trained: bool = False
    """Whether prompts that are trained on may be evaluated too."""
    pass_threshold: Number = 1.0
    pass_on: str | None = None
    """A reward's name, `name/extra`, or `reward` for the total. None is the only reward."""
    k: Annotated[list[Count], BeforeValidator(listed)] | None = None

    @model_validator(mode="after")
    def _enough_completions(self) -> "EvalSettings":
        if (most := max(self.ks, default=0)) > self.n:
            raise SettingError(["k"], f"{{key}} {most} needs as many completions a prompt. Raise eval.n from {self.n}.")
        return self

    @property
    def ks(self) -> list[int]:
        """Those for which pass@k is wanted."""
        return self.k or ([self.n] if self.n > 1 or self.pass_on else [])


class TrackerSettings(IdAndArgs):
    id: Literal["wandb", "mlflow"]


def _count_or_all(value: Any, check: Callable[[Any], Any]) -> Any:
    try:
        return check(value)
    except ValidationError:
        raise ValueError(f"should be all, or a whole number of at least 1, not {value!r}") from None


class RunSettings(Section):
    iterations: Count | None = None
    epochs: Annotated[Positive, Field(le=1_000_000)] | None = None
    seed: Annotated[Whole, Field(lt=2**32)] = 0
    output: Annotated[str | None, BeforeValidator(lambda path: str(path) if isinstance(path, PurePath) else path)] = (
        None
    )
    eval_every: Whole = 10
    save_every: Whole = 10
    keep_checkpoints: Annotated[Count | Literal["all"], WrapValidator(_count_or_all)] = 2
    dump_rollouts: bool = True
    max_failure_rate: Share = 0.25
    tensorboard: bool | None = None
    """None is true where TensorBoard is installed."""
    callbacks: Annotated[list[IdAndArgs], BeforeValidator(listed)] = []
    patience: Count | None = None
    trackers: Annotated[list[TrackerSettings], BeforeValidator(listed)] = []

    @model_validator(mode="after")
    def _consistent(self) -> "RunSettings":
        if self.patience is not None and not self.eval_every:
            raise SettingError(["patience"], "{key} counts evaluations, and run.eval_every is 0.")
        if len({tracker.id for tracker in self.trackers}) < len(self.trackers):
            raise SettingError(["trackers"], "{key} names one tracker twice.")
        if self.iterations is not None and self.epochs is not None:
            raise SettingError(["epochs"], "{key} and run.iterations both set the run's length. Keep only one.")
        return self


def _with_checked_sections(data: DataSettings) -> DataSettings:
    """Parses each source's own `env`, `rewards` and `metrics`, which the package `data` knows nothing of."""

    def checked(source: Source, *where: str | int) -> Source:
        own = {key: SourceEnv.parse(env, *where, key) for key, env in source.given("env").items()} | {
            key: [RewardSettings.parse(entry, *where, key, index) for index, entry in enumerate(listed(entries))]
            for key, entries in source.given("rewards", "metrics").items()
        }
        return source.model_copy(update=own)

    for side in "train", "eval":
        if isinstance(given := getattr(data, side), Source):
            data = data.model_copy(update={side: checked(given, side)})
        elif isinstance(given, list) and sources_in(given):
            data = data.model_copy(update={side: [checked(one, side, one.name or n) for n, one in enumerate(given)]})
    return data


class Config(LearnerConfig):
    data: Annotated[DataSettings, AfterValidator(_with_checked_sections)] = DataSettings()
    rewards: Annotated[list[RewardSettings], BeforeValidator(listed)] = []
    metrics: Annotated[list[RewardSettings], BeforeValidator(listed)] = []
    eval: EvalSettings = EvalSettings()
    run: RunSettings = RunSettings()

    @model_validator(mode="after")
    def _fits_a_run(self) -> "Config":
        algorithm, own_env = self.algorithm, self.env.id is not None
        if self.data.train is None and self.data.eval is None and not own_env:
            raise SettingError(["data", "train"], "{key} is required, unless env.id makes its own samples.")
        self._check_rewards()
        if not algorithm.writes_text and (self.rewards or self.metrics or self.model.critic):
            key = ["rewards"] if self.rewards else ["metrics"] if self.metrics else ["model", "critic"]
            raise SettingError(key, f"{{key}} does not apply to {algorithm.display_name}, which writes no text.")
        if self.run.epochs is not None and self.data.train is None:
            raise SettingError(["run", "epochs"], "{key} counts passes over data.train, which is not given.")
        if self.eval.k and not self.pass_ks:
            problem = "needs eval.pass_on, as there are several rewards. Name the one that says if an answer is right."
            raise SettingError(["eval", "k"], f"{{key}} {problem}")
        for name in "stop", *SERVER_KEYS:
            if getattr(self.eval_sampling, name) != getattr(self.sampling, name):
                raise SettingError(["eval", "sampling", name], f"{{key}} cannot differ from sampling.{name}.")
        if self.sampling.engine == "vllm":
            check_sampling(self.eval_sampling, "eval.sampling")
        algorithm.check_sizes(self.env.n_envs, self.env.max_episode_length or SAMPLED_TOKENS)
        return self

    def _check_rewards(self) -> None:
        """Checks that every sample has a way to be scored, and that sources have only sections that will be used."""
        algorithm, sources = self.algorithm, all_sources(self.data)
        are_rows = any(given is not None and not sources_in(given) for given in (self.data.train, self.data.eval))
        has_own = any(one.source.given("env", "rewards") for one in sources)
        for key, source in [((), None)] * (are_rows or not sources) + [one[1:3] for one in sources]:
            if source and source.env and not algorithm.is_sampled:
                problem = f"does not apply to {algorithm.display_name}. Describe its tools in a column tools."
                raise SettingError([*key, "env"], f"{{key}} {problem}")
            for section in source.given("rewards", "metrics") if source and not algorithm.writes_text else ():
                raise SettingError([*key, section], f"{{key}} does not apply to {algorithm.display_name}.")
            env = self.env.of_source(source.env if source else None, *key, "env")
            is_scored = self.rewards or (source and source.rewards) or env.id is not None or env.agent is not None
            if algorithm.needs_rewards and not is_scored:
                raise SettingError([*key * has_own, "rewards"], "{key} is required: a list of at least one.")

    @property
    def pass_ks(self) -> list[int]:
        """The k of each pass@k. The total of several rewards tells no pass, as one may pay for a wrong answer."""
        most = max(
            (len(one.source.rewards or self.rewards) for one in all_sources(self.data)), default=len(self.rewards)
        )
        return [] if most > 1 and self.eval.pass_on is None else self.eval.ks

    @property
    def eval_sampling(self) -> EvalSampling:
        return EvalSampling(**self.sampling.model_dump() | self.eval.sampling.model_dump(exclude_unset=True))

    def resolved(self) -> dict[str, Any]:
        """A tree with every default filled in, which parses to this config again. Objects are there by name only."""
        tree = {key: getattr(self, key) for key in _SECTIONS} | {"algorithm": self.algorithm.as_keys()}
        tree["eval"] = dict(self.eval) | {"sampling": self.eval.sampling.model_dump(exclude_unset=True)}
        tree["data"] = {
            key: f"<{len(value)} rows from Python>" if key in ("train", "eval") and _in_memory(value) else value
            for key, value in self.data
        }
        return plain(tree)


def _in_memory(data: Any) -> bool:
    """A short list of plain rows may have been written in the config, and belongs in it."""
    if isinstance(data, list | tuple):
        return (
            len(data) > _MOST_ROWS_SAVED
            or len(ascii(data)) > _MOST_CHARACTERS_SAVED
            or any(isinstance(row, Sample) for row in data)
        )
    return hasattr(data, "column_names")


def plain(value: Any) -> Any:
    """As YAML holds it."""
    if isinstance(value, Section):
        defaults = type(value).model_fields
        keys = {key: item for key, item in value if item is not None or defaults[key].default is not None}
        return plain(keys | ({"args": without_literal_secrets(keys["args"])} if "args" in keys else {}))
    if isinstance(value, Mapping):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple | set | frozenset):
        return [plain(item) for item in (value if isinstance(value, list | tuple) else sorted(value, key=repr))]
    if isinstance(value, Enum):
        return plain(value.value)
    if value is None or type(value) in (str, int, float, bool):
        return value
    if isinstance(value, PurePath | str):
        return str(value)
    names = (getattr(value, attribute, None) for attribute in ("name_or_path", "__name__", "name"))
    return f"<{next((name for name in names if name and isinstance(name, str)), type(value).__name__)}>"
