"""Runs every case through MindSpore's Ascend plugin, in one mode. The stand-in must be in the environment."""

from functools import partial

import mindspore as ms
import numpy as np

import cann
import moefuse.mindspore as moe
from moefuse.check import try_case
from moefuse.check.cases import CASES, Draw
from moefuse.check.routes import mindspore_routes
from moefuse.graph_ops import BY_NAME
from moefuse.kernels.ascend import package


class Network(ms.nn.Cell):
    def __init__(self, function, names, options):
        super().__init__()
        self.function, self.names, self.options = function, names, options

    def construct(self, *tensors):
        return self.function(**{self.names[at]: tensors[at] for at in range(len(tensors))}, **self.options)


def in_mode(mode, name):
    def run(**arguments):
        tensors = {key: value for key, value in arguments.items() if isinstance(value, ms.Tensor)}
        options = {key: value for key, value in arguments.items() if key not in tensors}
        network = Network(getattr(moe, name), tuple(tensors), options)

        def call(*given):
            return network(*given)

        return (ms.jit(call) if mode == "jit" else network)(*tensors.values())

    return run


def main(mode):
    ms.set_device("Ascend")
    ms.set_context(mode=ms.GRAPH_MODE if mode == "graph" else ms.PYNATIVE_MODE)
    (route,) = mindspore_routes()
    for name, case in CASES.items():
        if not route.lacks(BY_NAME[case.name]):
            before = cann.host(package.installed_soc()).launch_count()
            fault, _ = try_case(
                route._replace(function=partial(in_mode, mode)), case, Draw(np.random.default_rng(0), 9)
            )
            print(
                f"case {name}: {fault or 'right'}, {cann.host(package.installed_soc()).launch_count() - before} launch",
                flush=True,
            )
