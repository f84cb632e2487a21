"""Counting what real code costs, by running it on the meta device."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.flop_counter import FlopCounterMode, sdpa_flop_count

Meter = Callable[[], AbstractContextManager[Callable[[], int]]]
REST = "losses"
aten = torch.ops.aten


class AsOnGpu(TorchFunctionMode):
    """Gives meta tensors the autocast and the fused attention of a GPU, so that they take as much memory."""

    TYPES: Mapping[Callable[..., Any], torch.dtype] = {
        **dict.fromkeys(
            [F.conv2d, F.conv_transpose2d, F.linear, F.scaled_dot_product_attention], torch.bfloat16
        ),
        **dict.fromkeys([F.layer_norm, F.group_norm], torch.float32),
    }

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function in self.TYPES and torch.is_autocast_enabled("cpu"):
            args, kwargs = tree_map_only(Tensor, lambda x: x.to(self.TYPES[function]), (args, kwargs))
        if function is F.scaled_dot_product_attention:
            return aten._scaled_dot_product_flash_attention(*args[:3])[0]
        return function(*args, **kwargs)


def flop_counter() -> FlopCounterMode:
    """PyTorch's counter, with fused attention at the cost of its formula. A multiply-add counts as 2."""

    def forward(*shapes: Any, **_: Any) -> int:
        return sdpa_flop_count(*shapes[:3])

    def backward(*shapes: Any, **_: Any) -> int:
        return 2 * sdpa_flop_count(*shapes[1:4])

    kernels = ("flash_attention", "flash_attention_for_cpu", "efficient_attention", "cudnn_attention")
    rules = {
        getattr(aten, f"_scaled_dot_product_{kernel}{suffix}"): rule
        for kernel in kernels
        for suffix, rule in {"": forward, "_backward": backward}.items()
    }
    return FlopCounterMode(display=False, custom_mapping=rules)


@contextmanager
def flop_meter() -> Iterator[Callable[[], int]]:
    with flop_counter() as counter:
        yield counter.get_total_flops


class Ledger:
    """Costs by network, forward and backward. What no network does is put down to `REST`.

    `meter` yields a function that reads the running total: of FLOPs, unless it measures something else.
    """

    def __init__(self, networks: Mapping[str, nn.Module], meter: Meter = flop_meter) -> None:
        self.networks, self.meter = networks, meter
        self.costs: Counter[str] = Counter()

    def charge(self, times: float, work: Callable[[], object], rest: str = REST) -> None:
        """Run `work` once, and count it `times` times."""
        owner, counted = rest, 0
        claimed: set[Any] = set()

        def switch(name: str, *_: Any) -> None:
            nonlocal owner, counted
            now = read()
            self.costs[owner] += round(times * (now - counted))
            owner, counted = name, now

        def hand_over(old: str, new: str, _: nn.Module, *tensors: Any) -> None:
            """The backward pass of all that has led up to `tensors` is the old owner's."""
            nodes = [x.grad_fn for x in tree_leaves(tensors) if isinstance(x, Tensor)]
            while nodes:
                if (node := nodes.pop()) is not None and node not in claimed:
                    claimed.add(node)
                    node.register_prehook(partial(switch, old))
                    node.register_hook(partial(switch, rest))
                    nodes += [source for source, _ in node.next_functions]
            switch(new)

        with self.meter() as read, ExitStack() as hooks:
            counted = read()
            for name, network in self.networks.items():
                hooks.enter_context(network.register_forward_pre_hook(partial(hand_over, rest, name)))
                hooks.enter_context(network.register_forward_hook(partial(hand_over, name, rest)))
            work()
            switch(rest)
