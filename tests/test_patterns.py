import copy

import patterns
import pytest
import torch
from hypothesis import HealthCheck, given, seed, settings
from hypothesis import strategies as st
from patterns import PATTERNS, Host
from support import assert_gives_answers

import truecast

FREE = {"x": {0: "batch", 1: "time"}}


@pytest.fixture(autouse=True)
def cold_cache():
    patterns._GRIDS.clear()


def unseen_inputs():
    torch.manual_seed(7)
    sizes = [(1, 1), (1, 6), (2, 2), (3, 9), (6, 12), (1, 17), (2, 310)]
    return [(torch.randn(*size, 8) * scale,) for size in sizes for scale in (0.05, 1, 12)]


def export_and_judge(model, folder, probes, **settings):
    reference = copy.deepcopy(model)
    with torch.compiler.set_stance("force_eager"):
        bundle = truecast.export(
            model, (torch.randn(1, 6, 8),), out=folder, dynamic=FREE, **settings
        )
        for artifact in bundle.manifest.artifacts:
            assert_gives_answers(bundle, reference, probes, artifact.id)
    return bundle.manifest


@pytest.mark.filterwarnings("ignore:CUDA is not available")
@pytest.mark.parametrize("name", PATTERNS)
def test_pattern_is_right_and_its_repair_is_listed(name, tmp_path):
    manifest = export_and_judge(Host(PATTERNS[name]).eval(), tmp_path, unseen_inputs())
    if kind := PATTERNS[name].kind:
        assert kind in {repair.kind for repair in manifest.repairs}


@pytest.mark.parametrize(
    "name", ["elif_on_size", "two_value_branches", "cell_with_tuple_state", "while_on_value"]
)
def test_openvino_gains_from_the_same_repairs(name, tmp_path):
    export_and_judge(Host(PATTERNS[name]).eval(), tmp_path, unseen_inputs(), target="openvino")


@pytest.mark.parametrize("name", ["two_value_branches", "chunks_of_time"])
def test_control_flow_at_opset_17(name, tmp_path):
    assert (
        export_and_judge(Host(PATTERNS[name]).eval(), tmp_path, unseen_inputs(), opset=17).opset
        == 17
    )


@pytest.mark.long
def test_random_models_are_never_wrong(tmp_path_factory):
    chainable = [name for name, function in PATTERNS.items() if function.keeps_shape]
    exported = []

    @seed(0)
    @settings(
        max_examples=12, deadline=None, database=None, suppress_health_check=list(HealthCheck)
    )
    @given(
        st.lists(st.sampled_from(chainable), min_size=1, max_size=2),
        st.sampled_from(list(PATTERNS)),
    )
    def check(body, head):
        torch.manual_seed(0)
        model = Host(*(PATTERNS[name] for name in (*body, head))).eval()
        try:
            export_and_judge(model, tmp_path_factory.mktemp("random"), unseen_inputs()[:18])
        except truecast.TruecastError:
            exported.append(False)
        else:
            exported.append(True)

    check()
    assert sum(exported) >= 0.6 * len(exported), "refusing everything would also never be wrong"


def test_a_cache_that_is_warm_already(tmp_path):
    model = Host(PATTERNS["cache_in_a_global"]).eval()
    model(torch.randn(2, 6, 8))
    export_and_judge(model, tmp_path, unseen_inputs())


@pytest.mark.parametrize(("gain", "is_kept"), [(lambda n: 2, False), (lambda n: n // 150, True)])
def test_a_condition_is_left_out_only_if_it_changes_nothing(gain, is_kept, tmp_path):
    def step(self, x):
        return self.a(x) * (gain(x.shape[1]) if x.shape[1] < 300 else 2)

    manifest = export_and_judge(Host(step).eval(), tmp_path, unseen_inputs())
    assert ("branch" in {repair.kind for repair in manifest.repairs}) == is_kept


def test_code_written_for_a_gpu_runs_on_the_cpu(tmp_path):
    def step(self, x):
        ramp = torch.arange(x.shape[1], device="cuda:0").type(torch.cuda.FloatTensor)
        return self.a(x.cuda()) + ramp.to(torch.device("cuda"))[:, None]

    model = Host(step).eval()
    bundle = truecast.export(model, (torch.randn(1, 6, 8),), out=tmp_path, dynamic=FREE)
    assert any("CUDA" in repair.detail for repair in bundle.manifest.repairs)
    model.steps = [lambda self, x: self.a(x) + torch.arange(x.shape[1])[:, None]]
    assert_gives_answers(bundle, model, unseen_inputs())


def test_an_inner_size_that_is_one_in_the_example_stays_free(tmp_path):
    def step(self, x):
        rows, columns = x[::8, 0, 0], x[0, ::8, 0]
        grid = torch.meshgrid(*(torch.arange(len(e)) + 1 for e in (rows, columns)), indexing="ij")
        return self.a(x) * torch.stack([each.reshape(-1) for each in grid], 1).sum()

    probes = [(torch.randn(*sizes, 8),) for sizes in [(1, 1), (9, 3), (2, 30), (17, 17)]]
    export_and_judge(Host(step).eval(), tmp_path, probes)
