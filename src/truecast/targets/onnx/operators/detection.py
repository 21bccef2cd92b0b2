"""torchvision's operators. They are named by strings, since torchvision may not be imported."""

from typing import Any

from truecast.targets.onnx.operators.table import op, translates


@translates("torchvision::roi_pool")
def _roi_pool(x: Any, rois: Any, spatial_scale: float, height: int, width: int) -> Any:
    """Without the second result, the place of each maximum, which only gradients use."""
    return [op.MaxRoiPool(x, rois, pooled_shape=[height, width], spatial_scale=spatial_scale)]
