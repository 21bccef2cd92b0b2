"""`torch.autograd.grad` inside `forward`, traced as the plain operations of the backward pass."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch.fx.experimental import proxy_tensor


@contextmanager
def below_autograd() -> Iterator[None]:
    """torch.export records above autograd, where it cannot see the tensors that autograd saves."""
    mode = proxy_tensor.get_proxy_mode()
    assert mode is not None
    lower = proxy_tensor.ProxyTorchDispatchMode(
        mode.tracer, mode.tracing_mode, _allow_fake_constant=True
    )
    with proxy_tensor.disable_proxy_modes_tracing(), lower:
        yield
