"""Every key of a scenario, with its type, range and default. Editors show the descriptions."""

from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Discriminator,
    Field,
    Tag,
)

from banditfleet.scenario.names import check_name
from banditfleet_agent.covert.settings import Mode
from banditfleet_agent.settings import Timing
from banditfleet_core.impairment import Impairment
from banditfleet_core.limits import MAX_ARMS, MAX_BATCH, MAX_MACHINES, MAX_ROUNDS
from banditfleet_machines.noise import Noise

MAX_SEED = 2**63 - 1
MAX_DRIFTS = 1_000
_DAY_S = 86_400

# TOML reads 1e6 as a float, but it is how people write a million rounds.
_WHOLE = BeforeValidator(lambda n: int(n) if isinstance(n, float) and n.is_integer() else n)

Name = Annotated[str, AfterValidator(check_name)]
Seed = Annotated[int, Field(ge=0, le=MAX_SEED), _WHOLE]
Round = Annotated[int, Field(ge=1, le=MAX_ROUNDS), _WHOLE]
Batch = Annotated[int, Field(ge=1, le=MAX_BATCH), _WHOLE]
Machines = Annotated[int, Field(ge=1, le=MAX_MACHINES), _WHOLE]
Seconds = Annotated[float, Field(gt=0, le=_DAY_S)]
Means = Annotated[
    list[Annotated[float, Field(ge=0, le=1)]], Field(min_length=1, max_length=MAX_ARMS)
]
Verb = Literal["kill", "restart", "freeze", "thaw", "partition", "heal", "set-noise"]

ARM_FORMS = ("(means)", "(names)", "(count)")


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


class Table(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, strict=True, allow_inf_nan=False, defer_build=True
    )


class PolicyKeys(Table):
    """How each machine picks its commands."""

    name: str = Field(
        "ct-ucb",
        description='"ct-ucb", "kl-ucb", or your own "module:Class".',
        examples=["ct-ucb", "kl-ucb"],
    )
    lambda_: float | None = Field(
        None,
        alias="lambda",
        ge=0,
        le=1e6,
        description="λ in ct-ucb's corruption budget λ·n^α·ln n. 0.25; 2 under the paper's rules.",
    )
    alpha: float | None = Field(
        None, ge=0, le=1, description="α in that budget. 0; 0.5 under the paper's rules."
    )
    options: dict[str, Any] = Field({}, description="Keyword arguments for your own class.")


class ExclusionKeys(Table):
    """How the agent judges machines."""

    rules: Literal["calibrated", "paper", "none"] = Field(
        "calibrated", description='"paper" is Algorithm 2 as printed.'
    )
    delta: float = Field(
        0.01, ge=1e-100, lt=1, description="The most chance of ever convicting an honest machine."
    )
    check_every: Batch = Field(64, description="The rounds between two checks.")
    tolerance: float | None = Field(
        None,
        ge=0,
        le=1,
        description="How far honest machines' means may differ. "
        "0; 0.05 with a trace, [[drift]] or a device.",
    )
    allow_drift: bool | None = Field(
        None,
        description="Allow for means that change alike on all machines. "
        "false; true with [[drift]] or a device.",
    )


class MachineKeys(Table):
    """One machine, or a group of like machines."""

    id: Name = Field(description="The machine's name.")
    count: Machines | None = Field(None, description="Makes a group: id-1, id-2 and so on.")
    noise: Noise | None = Field(None, description="What is wrong with it. Left out: nothing.")
    link: Impairment | None = Field(None, description="Degrades its messages, both ways.")
    device: bool = Field(False, description="Real hardware: waited for, not started.")


class DriftKeys(Table):
    """A change of the arms' means, for all emulated machines."""

    at: Round = Field(description="The last round with the earlier means.")
    arms: Means = Field(description="The means from the next round on.")


class FaultKeys(Table):
    """Something that happens between two rounds."""

    at: Round = Field(description="The last round before the fault.")
    do: Verb = Field(description="restart undoes kill, thaw undoes freeze, heal undoes partition.")
    target: Name = Field(description='A machine, a group, "broker" or "agent".')
    for_s: Seconds | None = Field(None, description="How long the broker or the agent is down.")
    noise: Noise | None = Field(None, description="The new noise, for set-noise.")


class ExpectKeys(Table):
    """What must hold at the end. If something does not, the exit code is 1."""

    excluded: list[Name] | None = Field(None, description="Exactly these machines or groups.")
    max_regret: float | None = Field(None, description="The most regret.")
    max_missed: Annotated[int, Field(ge=0), _WHOLE] | None = Field(
        None, description="The most missed pulls."
    )
    caught_within: dict[Name, Round] | None = Field(
        None, description="By machine or group: the most rounds from turning faulty to exclusion."
    )


class TaskKeys(Table):
    seed: Seed | None = Field(None, description="Fixes every random draw. Left out: a fresh one.")
    fleet: Name | None = Field(None, description="Keeps fleets on one broker apart.")
    deadline_s: Seconds = Field(Timing.deadline_s, description="How long a reply may take.")
    round_s: float = Field(
        Timing.round_s, ge=0, le=_DAY_S, description="The least time that a round takes."
    )
    start_timeout_s: Seconds | None = Field(
        None, description="How long round 1 waits for the machines. 60; 600 with a device."
    )


class FleetKeys(TaskKeys):
    """A fleet of bandit machines, and an agent that excludes the faulty ones."""

    task: Literal["fleet"] = Field("fleet", description='"fleet" or "covert".')
    rounds: Round = Field(description="The length of the run, n.")
    h: Machines = Field(description="Machines selected each round = machines known to be honest.")
    arms: Arms | None = Field(
        None, description="Each arm's mean reward. If all machines are devices: a count, or names."
    )
    trace: str | None = Field(
        None, description="In place of arms: a CSV file to replay, relative to the scenario."
    )
    omit: list[Name] = Field([], description="Machines of the trace to leave out.")
    batch: Batch | None = Field(
        None, description="The most rounds in one message. check_every; 1 if round_s is set."
    )
    read_s: float = Field(
        Timing.read_s, ge=0, le=_DAY_S, description="Added to a device's deadline for each pull."
    )
    policy: PolicyKeys = Field(default_factory=lambda: PolicyKeys.model_validate({}))
    exclusion: ExclusionKeys = Field(default_factory=lambda: ExclusionKeys.model_validate({}))
    machines: list[MachineKeys] = Field([], max_length=MAX_MACHINES)
    drift: list[DriftKeys] = Field([], max_length=MAX_DRIFTS)
    faults: list[FaultKeys] = Field([])
    expect: ExpectKeys = Field(default_factory=lambda: ExpectKeys.model_validate({}))


class CovertKeys(TaskKeys):
    """Covert best-arm identification: find the best arm while a warden watches."""

    task: Literal["covert"] = Field(description='"fleet" or "covert".')
    arms: list[float] = Field(description="Each arm's mean reward.")
    warden: list[float] = Field(description="Each arm's mean in the warden's signal.")
    eta: float = Field(description="η: the divergence budget, in nats.")
    delta: float = Field(gt=0, lt=0.25, description="δ: the most chance of a wrong answer.")
    mode: Mode = Field("budgeted", description='"paper" is Algorithm 1; "open" hides nothing.')
    max_steps: Annotated[int, Field(ge=1, le=10**18), _WHOLE] = Field(
        10**12, description="Where an undecided run ends."
    )
    max_pulls: Round = Field(10**6, description="It also ends after this many pulls.")
