"""A W8A8 MoE layer as a MindSpore graph that serves any number of tokens. It needs no torch."""

import mindspore as ms
import numpy as np
from mindspore import Parameter, Tensor, nn, ops

import moefuse.mindspore as moe


class MoELayer(nn.Cell):
    """Takes float weights: router [H, E], gate_up [E, H, 2I], down [E, I, H]."""

    def __init__(self, router: np.ndarray, gate_up: np.ndarray, down: np.ndarray, top_k: int) -> None:
        super().__init__()
        self.router, self.experts, self.top_k = Parameter(Tensor(router)), router.shape[1], top_k
        for name, weight in (("gate_up", gate_up), ("down", down)):
            int8, scale = moe.quantize_weight(Tensor(weight))
            setattr(self, name, Parameter(int8, requires_grad=False))
            setattr(self, f"{name}_scale", Parameter(scale, requires_grad=False))

    def construct(self, x: Tensor) -> Tensor:
        logits, ids = ops.topk(ops.matmul(x, self.router), self.top_k)
        totals, tokens, order = moe.route(ids, self.experts)
        x_int8, x_scale = moe.dynamic_quant(ops.gather(x, tokens, 0))
        hidden, hidden_scale = moe.grouped_matmul_swiglu_quant(
            x_int8, self.gate_up, self.gate_up_scale, x_scale, totals
        )
        # Each row's gate rides on its scale, so the down projection's sum is the weighted one.
        row_scale = hidden_scale * ops.gather(ops.softmax(logits).reshape(-1), order, 0)
        operands = (hidden, self.down, totals, tokens, self.down_scale, row_scale)
        return moe.grouped_matmul_with_routing(
            *operands, top_k=self.top_k, mode="down", transpose_b=False, out_dtype=ms.float16, strict=False
        )


def in_numpy(x: np.ndarray, router: np.ndarray, gate_up: np.ndarray, down: np.ndarray, top_k: int) -> np.ndarray:
    logits = x @ router
    gates = np.exp(logits) * (logits >= np.sort(logits)[:, -top_k, None])
    gate, up = np.split(x @ gate_up, 2, axis=-1)
    return np.einsum("te,eth->th", gates / gates.sum(1, keepdims=True), gate / (1 + np.exp(-gate)) * up @ down)


def main() -> None:
    experts, hidden, width, top_k = 8, 256, 128, 2
    random = np.random.default_rng(0)
    router, gate_up, down = (
        (random.normal(size=shape) / shape[-2] ** 0.5).astype(np.float32)
        for shape in ((hidden, experts), (experts, hidden, 2 * width), (experts, width, hidden))
    )
    layer = MoELayer(router, gate_up, down, top_k)
    ms.set_context(mode=ms.GRAPH_MODE)
    layer.set_inputs(Tensor(shape=[None, hidden], dtype=ms.float32))
    for tokens in (1, 7, 100):
        x = random.normal(size=(tokens, hidden)).astype(np.float32)
        y, exact = layer(Tensor(x)).asnumpy(), in_numpy(x, router, gate_up, down, top_k)
        print(f"{tokens:3} tokens: relative error {np.linalg.norm(y - exact) / np.linalg.norm(exact):.2%}")


if __name__ == "__main__":
    main()
