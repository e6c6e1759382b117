"""The keys and the types of value that all tasks share. Editors show the descriptions."""

from typing import Annotated, ClassVar

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field

from banditfleet_agent.settings import Timing
from banditfleet_core.names import check_name
from banditfleet_core.protocol import MAX_ROUNDS

MAX_SEED = 2**63 - 1
DAY_S = 86_400

# TOML reads 1e6 as a float, but it is how people write a million rounds.
WHOLE = BeforeValidator(lambda n: int(n) if isinstance(n, float) and n.is_integer() else n)

Name = Annotated[str, AfterValidator(check_name)]
Seed = Annotated[int, Field(ge=0, le=MAX_SEED), WHOLE]
Round = Annotated[int, Field(ge=1, le=MAX_ROUNDS), WHOLE]
Seconds = Annotated[float, Field(gt=0, le=DAY_S)]

ARM_FORMS = ("(means)", "(names)", "(count)")  # pydantic's tags for the forms of `arms`


class Table(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, strict=True, allow_inf_nan=False, defer_build=True
    )


class TaskKeys(Table):
    tables: ClassVar[dict[str, tuple[type[BaseModel], str]]] = {}
    """By key: each nested table's model, and the words for where it goes in the file."""

    seed: Seed | None = Field(None, description="Fixes every random draw. Left out: a fresh one.")
    fleet: Name | None = Field(None, description="Keeps fleets on one broker apart.")
    deadline_s: Seconds = Field(Timing.deadline_s, description="How long a reply may take.")
    round_s: float = Field(
        Timing.round_s, ge=0, le=DAY_S, description="The least time that a round takes."
    )
    start_timeout_s: Seconds | None = Field(
        None, description="How long round 1 waits for the machines. 60; 600 with a device."
    )

    @property
    def needs_secret_seed(self) -> bool:
        """Whether the task has an opponent, who could find a short seed by trying all 2³¹."""
        return False
