"""The package's cases as torch calls, for any number of tokens."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch

import moefuse.torch as moe
from moefuse.check.cases import CASES, Draw
from moefuse.check.routes import to_torch

EXPERTS = Draw._field_defaults["experts"]


@dataclass(frozen=True, eq=False)
class Example:
    name: str
    tensors: Callable[[int], dict]
    options: dict

    def __call__(self, **tensors):
        return getattr(moe, self.name)(**{**self.options, **tensors})


def _example(case):
    def arguments(rows, seed):
        return [{name: to_torch(value) for name, value in part.items()} for part in case.arguments(draw(rows, seed))]

    return Example(case.name, lambda rows: arguments(rows, torch.randint(2**31, ()).item())[0], arguments(1, 0)[1])


def draw(rows, seed=0, **sizes):
    return Draw(np.random.default_rng(seed), rows, **sizes)


EXAMPLES = {name: _example(case) for name, case in CASES.items()}
