"""The covert task's question and answer. Hello, presence and end are the fleet's own.

A null step sends nothing, and no message says which step a pull belongs to.
"""

from typing import Literal

from pydantic import Field

from banditfleet_core.messages import Answer, Arm, Question

MAX_REWARD = 1e9  # far past any mean that a scenario may have, and its square is still finite


class PullRequest(Question):
    """Covert agent to machine: pull this arm once. Pulls are numbered 1, 2, … with no gaps."""

    type: Literal["pull"] = "pull"
    arm: Arm


class Reading(Answer):
    """Machine to covert agent: the reward of that pull."""

    type: Literal["reading"] = "reading"
    reward: float = Field(
        ge=-MAX_REWARD, le=MAX_REWARD, description="In units of the noise's standard deviation."
    )
