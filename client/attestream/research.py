"""The researcher profile and the fan-out. Neither needs a model provider: the callables are yours."""

from attestream._research.answers import read_answer
from attestream._research.fanout import fan_out, fan_out_async
from attestream._research.profile import Task, validate
from attestream_contracts.knowledge.findings import Verdict

__all__ = ["Task", "Verdict", "fan_out", "fan_out_async", "read_answer", "validate"]
