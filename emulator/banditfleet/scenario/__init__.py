"""Scenario files, checked and resolved into plans. See docs/scenarios.md."""

from banditfleet.scenario.faults import Fault
from banditfleet.scenario.loading import Source, check_classes, load, parse_noise
from banditfleet.scenario.overrides import parse_setting, parse_values
from banditfleet.scenario.plans import CovertPlan, Expect, FleetPlan, MachinePlan, Plan
from banditfleet.scenario.schema import json_schema

__all__ = [
    "CovertPlan",
    "Expect",
    "Fault",
    "FleetPlan",
    "MachinePlan",
    "Plan",
    "Source",
    "check_classes",
    "json_schema",
    "load",
    "parse_noise",
    "parse_setting",
    "parse_values",
]
