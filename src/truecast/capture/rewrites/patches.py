"""Python functions of torch and torchvision that branch on values, replaced while tracing."""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.nn.modules import transformer

Report = Callable[[str], None]


@contextmanager
def patched_functions(report: Report) -> Iterator[None]:
    """While tracing, replace the functions that no `TorchFunctionMode` sees."""
    with ExitStack() as stack:
        for owner, name, replacement in (
            (transformer, "_detect_is_causal_mask", _causal_hint(report)),
            (nn.TransformerEncoder, "forward", _encoder_forward(report)),
            (nn.RNNBase, "check_forward_args", _unless_packed(nn.RNNBase.check_forward_args)),
            (nn.LSTM, "check_forward_args", _unless_packed(nn.LSTM.check_forward_args)),
        ):
            stack.enter_context(patch.object(owner, name, replacement))
        if boxes := sys.modules.get("torchvision.ops.boxes"):
            stack.enter_context(_body_replaced(boxes.batched_nms, _batched_nms(report)))
        yield


@contextmanager
def _body_replaced(function: Any, replacement: Callable[..., Any]) -> Iterator[None]:
    """Unlike replacing a name, this reaches the modules that have imported the function."""

    def redirect(*args: Any, replacement: Any, **kwargs: Any) -> Any:
        return replacement(*args, **kwargs)

    original = function.__code__, function.__kwdefaults__
    function.__code__, function.__kwdefaults__ = redirect.__code__, {"replacement": replacement}
    try:
        yield
    finally:
        function.__code__, function.__kwdefaults__ = original


def _unless_packed(check: Callable[..., None]) -> Callable[..., None]:
    """The check of a packed batch's size reads a tensor, and the eager run has passed it."""

    def check_forward_args(self: Any, input: Tensor, hidden: Any, batch_sizes: Any) -> None:
        if batch_sizes is None:
            check(self, input, hidden, batch_sizes)

    return check_forward_args


def _causal_hint(report: Report) -> Callable[..., bool]:
    def detect(mask: Tensor | None, is_causal: bool | None = None, size: Any = None) -> bool:
        if is_causal is None and mask is not None:
            report("An attention mask is applied as given, without testing whether it is causal.")
        return is_causal is True

    return detect


def _encoder_forward(report: Report) -> Callable[..., Tensor]:
    """In eager inference the encoder skips trailing padding and leaves zeros in its place."""
    original = nn.TransformerEncoder.forward

    def forward(
        self: Any,
        src: Tensor,
        mask: Tensor | None = None,
        src_key_padding_mask: Tensor | None = None,
        is_causal: bool | None = None,
    ) -> Tensor:
        output = original(self, src, mask, src_key_padding_mask, is_causal)
        skips_padding = (
            torch.backends.mha.get_fastpath_enabled()
            and getattr(self, "use_nested_tensor", False)
            and not self.layers[0].training
            and src.ndim == 3
            and mask is None
        )
        if src_key_padding_mask is None or not skips_padding:
            return output
        report("TransformerEncoder's padded positions hold what its eager fast path leaves there.")
        padded = src_key_padding_mask.bool()
        only_trailing = (padded | (padded.cumsum(1) == 0)).all()
        blank = output.new_zeros(1, 1, output.shape[2])
        blank = blank if self.norm is None else self.norm(blank)
        return torch.where((padded & only_trailing)[..., None], blank, output)

    return forward


def _batched_nms(report: Report) -> Callable[..., Tensor]:
    def batched_nms(boxes: Tensor, scores: Tensor, idxs: Tensor, iou_threshold: float) -> Tensor:
        report("batched_nms is one suppression over boxes moved apart by class, for any count.")
        coordinates = boxes.flatten()
        highest = torch.cat([coordinates, boxes.new_full((1,), -torch.inf)]).amax()
        lowest = torch.cat([coordinates, boxes.new_zeros(1)]).amin()
        # Up to 1,000 boxes torchvision shifts them so too, and lets negative coordinates meet the
        # class before. Beyond that it takes the classes one by one.
        many = torch.scalar_tensor(boxes.shape[0], dtype=torch.int64) > 1000
        offsets = idxs.to(boxes.dtype) * (highest + 1 - lowest * many)
        kept: Tensor = torch.ops.torchvision.nms(boxes + offsets[:, None], scores, iou_threshold)
        return kept

    return batched_nms
