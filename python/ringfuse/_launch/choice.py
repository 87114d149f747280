"""Picks the launcher for a plan."""

from .command import CommandLauncher
from .elastic import ElasticLauncher
from .fixed import FixedLauncher
from .plan import Plan


def launcher_for(plan: Plan) -> CommandLauncher:
    return FixedLauncher(plan) if plan.elastic is None else ElasticLauncher(plan, plan.elastic)
