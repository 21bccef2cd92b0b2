"""Models that ask whether they are being traced."""

import numpy as np
import pytest
import torch
from patterns import Host
from support import assert_gives_answers
from torch._subclasses import FakeTensor
from torch.compiler import is_compiling
from torch.fx._symbolic_trace import is_fx_tracing
from transformers.utils import is_torchdynamo_compiling, is_tracing

import truecast

PROBES = [(torch.randn(*sizes, 8),) for sizes in [(2, 310), (1, 300), (1, 7)]]
HAS_KERNEL = True


def export(step, folder, **settings):
    model = Host(step, lambda self, x: self.a(x)).eval()
    example, free = (torch.randn(1, 6, 8),), {"x": {0: "batch", 1: "time"}}
    return model, truecast.export(model, example, out=folder, dynamic=free, **settings)


def kernel(x):
    """Twice `x`, in a way that cannot be traced."""
    values = np.frombuffer(x.numpy().tobytes(), np.float32)
    return torch.from_numpy(values * 2).reshape(x.shape)


@pytest.mark.parametrize(
    "asks",
    [
        is_compiling,
        torch.compiler.is_exporting,
        torch._utils.is_compiling,
        is_fx_tracing,
        is_torchdynamo_compiling,
    ],
)
def test_a_condition_of_the_eager_form_is_in_the_file(asks, tmp_path):
    model, bundle = export(lambda _, x: x * 2 if not asks() and x.shape[1] > 300 else x, tmp_path)
    assert_gives_answers(bundle, model, PROBES)
    assert not is_compiling()


def test_so_are_its_other_steps(tmp_path):
    def step(self, x):
        if not is_compiling():
            x = x[:, :300]
            if x.abs().max() > 1e6:
                x = x.clamp(-1, 1)
        return x

    model, bundle = export(step, tmp_path)
    assert_gives_answers(bundle, model, [*PROBES, (torch.randn(1, 7, 8) * 1e7,)])


def test_the_export_form_is_taken_if_the_eager_one_cannot_be(tmp_path):
    def step(self, x):
        if is_compiling() or not HAS_KERNEL:
            return x * 2
        assert x.ndim == 3
        return kernel(x) if x.shape[1] % 2 else x + x

    model, bundle = export(step, tmp_path)
    assert_gives_answers(bundle, model, PROBES)
    assert any("form that it takes for export" in each.detail for each in bundle.manifest.repairs)


def behind_a_kernel(self, x):
    x = x * 2 if is_compiling() else kernel(x)
    return x * 2 if not is_compiling() and x.shape[1] > 30_000 else x


def by_type(self, x):
    return x * 2 if not isinstance(x, FakeTensor) and x.shape[1] > 30_000 else x


def through_transformers(self, x):
    return x * 2 if not is_tracing(x) and x.shape[1] > 30_000 else x


@pytest.mark.parametrize("step", [behind_a_kernel, by_type, through_transformers])
def test_a_test_that_no_trace_and_no_probe_sees_is_refused(step, tmp_path):
    with pytest.raises(truecast.CheckError, match=r"skips a test at test_forms.py.*> 30_000"):
        export(step, tmp_path)


def test_an_export_form_that_differs_is_refused(tmp_path):
    def step(self, x):
        if not is_compiling():
            x = kernel(x)
        return x

    with pytest.raises(truecast.CheckError, match="which no trace reached"):
        export(step, tmp_path)
