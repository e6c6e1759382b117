"""Every key of a fleet's scenario, with its type, range and default."""

from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal

from pydantic import AfterValidator, Discriminator, Field, Tag, create_model

from banditfleet.scenario.faults import MAX_OUTAGE_S, REFUSAL_CODES, UNDOES, VERBS
from banditfleet.scenario.keys import DAY_S, WHOLE, Name, Round, Table, TaskKeys
from banditfleet_agent.settings import Timing
from banditfleet_core.mqtt.impairment import Direction, Impairment
from banditfleet_core.policies import POLICIES, POLICY_SETTINGS
from banditfleet_core.protocol import MAX_ARMS, MAX_BATCH, MAX_MACHINES
from banditfleet_machines.noise import Noise

MAX_DRIFTS = 1_000
MAX_CLIENTS = 100
MAX_TEMPLATE_CHARS = 10_000
MAX_UNIT_CHARS = 20

_CWD = "Where the command runs, relative to the scenario. Left out: beside it."
_BUILD = "In place of image: a folder with a Dockerfile, relative to the scenario."


def _check_argument(text: str) -> str:
    if "\0" in text:
        raise ValueError("a program cannot be given a NUL character; remove it")
    return text


def _check_variable(name: str) -> str:
    if not (name.isascii() and name.isidentifier()):
        raise ValueError("a variable's name has only letters, digits and _, as MQTT_URL does")
    return name


Batch = Annotated[int, Field(ge=1, le=MAX_BATCH), WHOLE]
Machines = Annotated[int, Field(ge=1, le=MAX_MACHINES), WHOLE]
Argument = Annotated[str, AfterValidator(_check_argument)]
Command = Annotated[list[Argument], Field(min_length=1)]
Range = Annotated[list[float], Field(min_length=2, max_length=2)]
Means = Annotated[
    list[Annotated[float, Field(ge=0, le=1)]], Field(min_length=1, max_length=MAX_ARMS)
]


def _arm_form(arms: object) -> str:
    if isinstance(arms, int):
        return "(count)"
    named = isinstance(arms, list) and arms and all(isinstance(arm, str) for arm in arms)
    return "(names)" if named else "(means)"


Arms = Annotated[
    Annotated[Means, Tag("(means)")]
    | Annotated[list[Name], Field(min_length=1, max_length=MAX_ARMS), Tag("(names)")]
    | Annotated[int, Field(ge=1, le=MAX_ARMS), Tag("(count)")],
    Discriminator(_arm_form),
]


if TYPE_CHECKING:
    _PolicySettings = Table
else:
    _fields = {key: setting.field for key, setting in POLICY_SETTINGS.items()}
    _PolicySettings = create_model("_PolicySettings", __base__=Table, **_fields)


class PolicyKeys(_PolicySettings):
    """How each machine picks its commands."""

    name: str = Field(
        "ct-ucb",
        description="".join(f'"{name}", ' for name in POLICIES)
        + 'or your own "file.py" or "module:Class".',
        examples=[*POLICIES],
    )
    lambda_: float | None = Field(
        None,
        alias="lambda",
        ge=0,
        le=1e6,
        description="λ in ct-ucb's corruption budget λ·n^α·ln n. "
        "Default: 0.25, or 2 under the paper's rules.",
    )
    alpha: float | None = Field(
        None,
        ge=0,
        le=1,
        description="α in that budget. Default: 0, or 0.5 under the paper's rules.",
    )
    exploration: float | None = Field(
        None, ge=0, le=1e12, description="The index's constant, in place of the policy's own."
    )
    options: dict[str, Any] = Field(
        {}, description="Your own file's settings, or your class's keyword arguments."
    )


class ExclusionKeys(Table):
    """How the agent decides which machines to exclude."""

    rules: Literal["calibrated", "paper", "none"] = Field(
        "calibrated",
        description='"paper" is Algorithm 2, by default as printed. '
        'With [telemetry] and no key here, "none".',
    )
    extra_rules: Annotated[list[str], Field(max_length=16)] | None = Field(
        None,
        description="Your own rules' files. They are tried after the calibrated rules, "
        'or alone with rules = "none".',
    )
    delta: float = Field(
        0.01,
        ge=1e-100,
        lt=1,
        description="The highest chance that any honest machine gets a verdict.",
    )
    check_every: Batch = Field(64, description="The rounds between two checks.")
    honest: Machines | None = Field(
        None,
        description="The least number of honest machines. "
        "Default: h, or a majority with a device, in_order, or noise that falsifies rewards.",
    )
    same_arms: bool | None = Field(
        None,
        description="Honest machines agree arm by arm. "
        "Default: true, except with a trace of two or more arms, or machines with their own arms.",
    )
    tolerance: float | None = Field(
        None,
        ge=0,
        le=1,
        description="How far honest machines' means may differ. "
        "Default: 0, or 0.05 with a trace or a device.",
    )
    allow_drift: bool | None = Field(
        None,
        description="Allow for means that change alike on all machines. "
        "Default: true with [[drift]], a device or in_order, and otherwise false.",
    )
    trials: bool | None = Field(
        None,
        description="Try other arms now and then, to follow the best one as it changes. "
        "Default: true with allow_drift, the calibrated rules and two or more arms.",
    )
    readmit_after: Round | None = Field(
        None,
        description="Readmit a machine so many rounds after its verdict, and twice as long after "
        "each further one. Left out: only when asked.",
    )
    eta_factor: float | None = Field(
        None, gt=0, le=1e6, description="The factor in η, under the paper's rules. Default: 4."
    )
    zeta_factor: float | None = Field(
        None, ge=0, le=1e6, description="The factor in ζ, under the paper's rules. Default: 4."
    )
    lines: list[Literal[12, 13, 15, 18]] | None = Field(
        None, description="The lines that exclude, under the paper's rules. Default: all four."
    )


class MachineKeys(Table):
    """One machine, or a group of identical machines."""

    id: Name = Field(description="The machine's name.")
    count: Machines | None = Field(None, description="Makes a group: id-1, id-2 and so on.")
    arms: Means | None = Field(None, description="This machine's means, in place of the fleet's.")
    policy: PolicyKeys | None = Field(
        None, description="This machine's policy, in place of the fleet's."
    )
    noise: Noise | None = Field(None, description="What is wrong with it. Left out: nothing.")
    link: Impairment | None = Field(None, description="Degrades its messages, both ways.")
    device: bool = Field(
        False, description="Real hardware, which the run waits for and does not start."
    )
    command: Command | None = Field(
        None, description="Makes it a device that the run starts: a program and its arguments."
    )
    cwd: Argument | None = Field(None, description=_CWD)
    image: Annotated[Argument, Field(min_length=1)] | None = Field(
        None, description="Makes it a device that the run starts as a container of this image."
    )
    build: Annotated[Argument, Field(min_length=1)] | None = Field(None, description=_BUILD)

    @property
    def is_program(self) -> bool:
        return bool(self.command or self.image or self.build)

    @property
    def is_device(self) -> bool:
        return self.device or self.is_program


class TelemetryKeys(Table):
    """Makes each emulated machine publish its readings as an ordinary sensor does."""

    topic: str = Field("sensors/{id}", description="It may have {id} and {arm}.")
    payload: str = Field(
        "{value}",
        max_length=MAX_TEMPLATE_CHARS,
        description="It has {value}, and may have {time}, {round}, {id} and {arm}.",
    )
    range: Range | None = Field(
        None, description="The values of the rewards 0 and 1. Default: reward_range, or [0, 1]."
    )
    decimals: Annotated[int, Field(ge=0, le=15), WHOLE] | None = Field(
        None, description="Of each value. Default: enough for a thousandth of the range."
    )


class ClientKeys(Table):
    """A program of yours that the run starts, with a login for the telemetry."""

    id: Name = Field(description="The client's name.")
    command: Command | None = Field(
        None,
        description="A program and its arguments. They may have {broker}, {host}, {port}, "
        "{username}, {password}, {topic} and {folder}.",
    )
    env: dict[Annotated[str, AfterValidator(_check_variable)], Argument] = Field(
        {}, description="Its own environment variables, with the same placeholders."
    )
    cwd: Argument | None = Field(None, description=_CWD)
    image: Annotated[Argument, Field(min_length=1)] | None = Field(
        None, description="Makes it a container of this image."
    )
    build: Annotated[Argument, Field(min_length=1)] | None = Field(None, description=_BUILD)
    telemetry: bool = Field(True, description="False if it uses only its other topics.")
    topics: list[str] = Field(
        [], max_length=100, description="Other topics that it may read and write, with + and #."
    )
    link: Impairment | None = Field(None, description="Degrades its messages, both ways.")


class FaultKeys(Table):
    """Something that happens between two rounds."""

    at: Annotated[int, Field(ge=0), WHOLE] = Field(description="The last round before the fault.")
    do: Literal[*VERBS] = Field(  # type: ignore[valid-type]
        description=" ".join(f"{undo} undoes {', '.join(dos)}." for undo, dos in UNDOES.items())
    )
    target: Name = Field(description='A machine, a group, a client, "broker" or "agent".')
    for_s: float | None = Field(
        None,
        description="How long the broker or the agent is down.",
        json_schema_extra={"minimum": 0, "maximum": MAX_OUTAGE_S},
    )
    noise: Noise | None = Field(None, description="The new noise, for set-noise.")
    link: Impairment | None = Field(None, description="The new link, for set-link.")
    direction: Direction | None = Field(
        None, description="Makes a partition one-way: only messages that go this way are lost."
    )
    code: Annotated[int, WHOLE] | None = Field(
        None,
        description="Makes refuse answer each login with this code. Left out: it refuses TCP.",
        json_schema_extra={"minimum": REFUSAL_CODES[0], "maximum": REFUSAL_CODES[-1]},
    )


class DriftKeys(Table):
    """A change of the arms' means, for all emulated machines."""

    at: Round = Field(description="The last round with the earlier means.")
    arms: Means = Field(description="The means from the next round on.")


class ExpectKeys(Table):
    """What must hold at the end. If something does not, the exit code is 1."""

    excluded: list[Name] | None = Field(None, description="Exactly these machines or groups.")
    active: list[Name] | None = Field(
        None,
        description="These machines or groups end active. "
        "Left out: no machine ends silent without a fault to explain it.",
    )
    max_regret: float | None = Field(None, description="The highest regret that passes.")
    max_missed: Annotated[int, Field(ge=0), WHOLE] | None = Field(
        None, description="The most pulls that may be missed."
    )
    caught_within: dict[Name, Round] | None = Field(
        None, description="By machine or group: the most rounds from turning faulty to exclusion."
    )
    back_within: dict[Name, Annotated[int, Field(ge=0), WHOLE]] | None = Field(
        None, description="By machine or group: the most rounds of silence once a fault has ended."
    )


class ColumnKeys(Table):
    """The headings of a trace's columns. Any that you leave out are detected."""

    machine: str | None = Field(None, description="Names each row's machine.")
    arm: str | None = Field(None, description="Names its arm. With no such column there is one.")
    reward: str | None = Field(None, description="Holds the measurement.")
    time: str | None = Field(
        None,
        description='For in_order. "Date+Time" joins two columns. '
        '"day-first" reads 01/02 as 1 February.',
    )
    time_format: str | None = Field(
        None, description='For unusual times: their strptime codes, such as "%y/%m/%d %H:%M".'
    )


class FleetKeys(TaskKeys):
    """A fleet of bandit machines, and an agent that excludes the faulty ones."""

    tables: ClassVar = {
        "policy": (PolicyKeys, "under [policy]"),
        "exclusion": (ExclusionKeys, "under [exclusion]"),
        "machines": (MachineKeys, "under [[machines]]"),
        "telemetry": (TelemetryKeys, "under [telemetry]"),
        "clients": (ClientKeys, "under [[clients]]"),
        "faults": (FaultKeys, "under [[faults]]"),
        "drift": (DriftKeys, "under [[drift]]"),
        "expect": (ExpectKeys, "under [expect]"),
        "columns": (ColumnKeys, "inside columns = { … }"),
        "noise": (Noise, "inside a machine's noise = { … }"),
        "link": (Impairment, "inside a machine's link = { … }"),
    }

    task: Literal["fleet"] = Field("fleet", description='"fleet" or "covert".')
    rounds: Round | None = Field(
        None,
        description="The length of the run, n. Left out: one for each step of a trace with "
        "in_order, or else, with a device, until the run is stopped.",
    )
    h: Machines | None = Field(
        None, description="The machines selected each round. Left out, with [telemetry]: all."
    )
    arms: Arms | None = Field(
        None, description="Each arm's mean reward. If all machines are devices: a count, or names."
    )
    reward_sd: float | None = Field(
        None,
        ge=0,
        le=1,
        description="Gives emulated machines Gaussian scatter around each mean, within [0, 1]. "
        "Left out: each reward is 0 or 1.",
    )
    trace: str | None = Field(
        None, description="In place of arms: a CSV file to replay, relative to the scenario."
    )
    omit: list[Name] = Field([], description="Machines of the trace to leave out.")
    columns: ColumnKeys | None = None
    reward_range: Range | None = Field(
        None, description="The readings that count as the rewards 0 and 1, such as [-40, 125]."
    )
    unit: Annotated[Name, Field(max_length=MAX_UNIT_CHARS)] | None = Field(
        None, description='The unit of reward_range, such as "°C".'
    )
    in_order: bool = Field(False, description="Replay the trace through time.")
    batch: Batch | None = Field(
        None, description="The most rounds in one message. Default: check_every, or 1 with round_s."
    )
    read_s: float = Field(
        Timing.read_s, ge=0, le=DAY_S, description="Added to a device's deadline for each pull."
    )
    policy: PolicyKeys = Field(default_factory=lambda: PolicyKeys.model_validate({}))
    exclusion: ExclusionKeys = Field(default_factory=lambda: ExclusionKeys.model_validate({}))
    machines: list[MachineKeys] = Field([], max_length=MAX_MACHINES)
    telemetry: TelemetryKeys | None = None
    clients: list[ClientKeys] = Field([], max_length=MAX_CLIENTS)
    drift: list[DriftKeys] = Field([], max_length=MAX_DRIFTS)
    faults: list[FaultKeys] = Field([])
    expect: ExpectKeys = Field(default_factory=lambda: ExpectKeys.model_validate({}))

    @property
    def needs_secret_seed(self) -> bool:
        return any(entry.is_device for entry in self.machines)  # a device may be hostile
