"""Ways in which people write `forward`, by kind. Each takes `x` of [batch, time, 8]."""

import functools
import math
from math import sqrt

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F

PATTERNS = {}


class Host(nn.Module):
    """The layers that the patterns use."""

    def __init__(self, *steps):
        super().__init__()
        self.steps = steps
        self.a, self.b = nn.Linear(8, 8), nn.Linear(8, 8)
        self.gru, self.lstm = nn.GRUCell(8, 8), nn.LSTMCell(8, 8)
        self.experts = nn.ModuleList(nn.Linear(8, 8) for _ in range(8))
        self.enabled = nn.Buffer(torch.tensor(True))
        self.table = nn.Buffer(torch.randn(4, 8), persistent=False)
        self.cache, self.slot = {}, None

    def forward(self, x):
        for step in self.steps:
            x = step(self, x)
        return x


def pattern(kind, keeps_shape=False):
    def register(function):
        function.kind, function.keeps_shape = kind, keeps_shape
        PATTERNS[function.__name__] = function
        return function

    return register


@pattern("branch", keeps_shape=True)
def elif_on_size(self, x):
    if x.shape[1] < 4:
        return self.a(x)
    if x.shape[1] > 300:
        return self.b(x)
    return x.tanh()


@pattern("branch", keeps_shape=True)
def branch_on_area(self, x):
    return self.a(x) if x.shape[0] * x.shape[1] > 50 else self.b(x)


@pattern("branch")
def pad_to_multiple(self, x):
    if x.shape[1] % 4:
        x = F.pad(x, (0, 0, 0, 4 - x.shape[1] % 4))
    return self.a(x).unflatten(1, (-1, 4)).mean(2)


@pattern("branch", keeps_shape=True)
def branch_on_batch_one(self, x):
    return x - x.mean(0) if x.size(0) > 1 else self.a(x)


@pattern("branch")
def squeeze_first_axis(self, x):
    return self.a(x).squeeze(0).softmax(0).reshape(-1, 8)


@pattern("branch", keeps_shape=True)
def branch_on_item(self, x):
    spread = x.std().item()
    if spread > 3 and x.min() < 0:
        x = x / spread
    return self.a(x)


@pattern("branch", keeps_shape=True)
def two_value_branches(self, x):
    if x.abs().max() > 10:
        x = x / 10
    x = self.a(x)
    return self.b(x) if x.mean() > 0 else x.relu()


@pattern("branch")
def empty_selection(self, x):
    kept = x[x[..., 0] > 2]
    if len(kept) == 0:
        return x.new_zeros(8)
    return self.a(kept).amax(0)


@pattern("branch", keeps_shape=True)
def experts_that_may_get_nothing(self, x):
    choice = self.a(x).argmax(-1)
    out = torch.zeros_like(x)
    for number, expert in enumerate(self.experts):
        chosen = choice == number
        if chosen.any():
            out[chosen] = expert(x[chosen])
    return out


@pattern("branch", keeps_shape=True)
def rescale_in_every_layer(self, x):
    for layer in self.experts:
        x = x + layer(x)
        if x.abs().max() > 6:
            x = x / 4
    return x


@pattern("branch", keeps_shape=True)
def early_exit(self, x):
    for layer in self.experts[:4]:
        x = x + layer(x)
        if x.abs().mean() > 1.1:
            break
    return x


@pattern("branch", keeps_shape=True)
def equality_of_tensors(self, x):
    return self.a(x) if torch.equal(x, x.round()) or torch.allclose(x, x.abs()) else self.b(x)


@pattern("assertion", keeps_shape=True)
def checks_that_raise(self, x):
    if not torch.isfinite(x).all():
        raise ValueError(f"bad input: {x.max():.2f}")
    if x.abs().max().item() > 1e30:
        message = "too large"
        raise ValueError(message)
    assert x.shape[1] < 5000
    return self.a(x)


@pattern(None, keeps_shape=True)
def flag_in_a_buffer(self, x):
    return self.a(x) if self.enabled else self.missing(x)


@pattern("loop", keeps_shape=True)
def index_loop_writing_rows(self, x):
    out = torch.zeros_like(x)
    for i in range(len(x)):
        out[i] = self.a(x[i]) / (1 + x[i].abs().max())
    return out


@pattern("loop", keeps_shape=True)
def enumerate_and_cat(self, x):
    return torch.cat([(self.a(row) + i)[None] for i, row in enumerate(x)], dim=0)


@pattern("loop", keeps_shape=True)
def cell_with_tuple_state(self, x):
    state, outputs = None, []
    for step in x.unbind(1):
        state = self.lstm(step, state)
        outputs.append(state[0])
    return torch.stack(outputs, dim=1)


@pattern("loop")
def both_directions(self, x):
    forward = backward = x.new_zeros(x.size(0), 8)
    ahead, behind = [], []
    for t in range(x.size(1)):
        forward = self.gru(x[:, t], forward)
        ahead.append(forward)
    for t in reversed(range(x.size(1))):
        backward = self.gru(x[:, t], backward)
        behind.insert(0, backward)
    every = torch.cat([torch.stack(ahead, 1), torch.stack(behind, 1)], -1)
    return every + torch.cat([forward, backward], -1)[:, None]


@pattern("loop", keeps_shape=True)
def history_list(self, x):
    states = [x[:, 0]]
    for t in range(1, x.shape[1]):
        states.append(0.5 * self.a(states[-1]).tanh() + x[:, t])
    return torch.stack(states, 1) + states[-1][:, None]


@pattern("loop", keeps_shape=True)
def reads_earlier_rows(self, x):
    out = x.clone()
    for t in range(1, x.shape[1]):
        out[:, t] = 0.9 * out[:, t - 1] + 0.1 * x[:, t]
    return out


@pattern("branch", keeps_shape=True)
def branch_after_a_loop_that_may_not_run(self, x):
    state = x[:, 0]
    for t in range(1, x.shape[1]):
        state = self.gru(x[:, t], state)
    return x + state[:, None] if x.shape[1] > 1 else -x


@pattern(None)
def same_padding_many_times(self, x):
    x = x.mT
    for _ in range(8):
        needed = max((math.ceil(x.shape[2] / 2) - 1) * 2 + 3 - x.shape[2], 0)
        x = F.avg_pool1d(F.pad(x, (needed // 2, needed - needed // 2)), 3, 2) * 2
    return x


@pattern("loop")
def sum_from_zero(self, x):
    total, count = 0, 0
    for row in x:
        total += self.a(row).relu().mean(0)
        count += 1
    return total / count


@pattern("loop")
def builtin_sum(self, x):
    parts = [self.a(row).square() for row in x]
    return sum(parts) / len(parts)


@pattern("loop", keeps_shape=True)
def chunks_of_time(self, x):
    pieces = [self.a(x[:, s : s + 4]).softmax(1) for s in range(0, x.shape[1], 4)]
    return torch.cat(pieces, 1)


@pattern("loop", keeps_shape=True)
def split_into_chunks(self, x):
    return torch.cat([chunk - chunk.mean(1, keepdim=True) + 1 for chunk in x.split(3, dim=1)], 1)


@pattern("loop", keeps_shape=True)
def growing_prefix(self, x):
    seen = x[:, :1]
    for t in range(1, x.shape[1]):
        seen = torch.cat([seen, (x[:, t] + self.a(seen.mean(1)))[:, None]], 1)
    return seen


@pattern("loop", keeps_shape=True)
def nested_loops(self, x):
    rows = []
    for row in x:
        state, steps = row.new_zeros(8), []
        for step in row:
            state = self.a(state + step).tanh()
            steps.append(state)
        rows.append(torch.stack(steps))
    return torch.stack(rows)


@pattern("loop", keeps_shape=True)
def branch_inside_loop(self, x):
    rows = []
    for row in x:
        if row.mean() > 0:
            rows.append(self.a(row))
        else:
            rows.append(self.b(row) * 2)
    return torch.stack(rows)


@pattern("loop")
def append_only_some(self, x):
    kept = [x[0, 0]]
    for step in x[0]:
        if step.sum() > 0:
            kept.append(self.a(step))
    return torch.stack(kept)


@pattern("loop")
def first_step_is_special(self, x):
    for t in range(x.shape[1]):
        state = x[:, 0] if t == 0 else self.gru(x[:, t], state)  # noqa: F821
    return state


@pattern("loop", keeps_shape=True)
def while_on_value(self, x):
    steps = 0
    while x.abs().max() > 0.5 and steps < 50:
        x = x / 2
        steps += 1
    return self.a(x) + steps


@pattern("loop")
def while_on_counter(self, x):
    t, state = 0, x.new_zeros(x.shape[0], 8)
    while t < x.shape[1]:
        state = self.gru(x[:, t], state)
        t += 2
    return state


@pattern("loop")
def collect_until_stop(self, x):
    state, frames = x.mean(1).abs() + 0.1, []
    while True:
        state = state * 1.7
        frames.append(self.a(state))
        if state.max() > 20:
            break
    return torch.stack(frames, 1)


@pattern("loop", keeps_shape=True)
def return_from_loop(self, x):
    for _ in range(40):
        x = x * 0.7
        if x.norm() < 1:
            return self.a(x)
    return self.b(x)


@pattern("loop")
def count_from_a_value(self, x):
    for _ in range(int(x.abs().mean().clamp(max=5).item() * 3)):
        x = self.a(x).tanh()
    return x


@pattern("loop", keeps_shape=True)
def state_in_an_attribute(self, x):
    self.slot = torch.zeros_like(x[:, 0])
    out = []
    for t in range(x.shape[1]):
        self.slot = 0.5 * self.slot + x[:, t]
        out.append(self.slot.tanh())
    return torch.stack(out, 1)


@pattern("loop", keeps_shape=True)
def lists_by_image(self, x):
    results = [{} for _ in range(len(x))]
    for i, result in enumerate(results):
        result["features"] = self.a(x[i])
    return torch.stack([result["features"] for result in results])


@pattern("size", keeps_shape=True)
def python_maths_on_sizes(self, x):
    n = x.shape[1]
    return self.a(x) * math.log(n + 1) / sqrt(n) + int(math.sqrt(n)) + float(n) ** 0.5


@pattern("branch", keeps_shape=True)
def table_by_size(self, x):
    return self.experts[min(x.shape[1] // 4, 3)](x)


@pattern(None, keeps_shape=True)
def cache_on_first_call(self, x):
    if self.slot is None or self.slot.shape[0] != x.shape[1]:
        self.slot = torch.arange(x.shape[1])[:, None].float().sin()
    return self.a(x) + self.slot


@pattern("branch", keeps_shape=True)
def buffer_that_grows(self, x):
    if x.shape[1] > self.table.shape[0]:
        self.table = torch.cat([self.table[:4], torch.ones(x.shape[1] - 4, 8)])
    return x + self.table[: x.shape[1]]


@pattern("size", keeps_shape=True)
def cache_keyed_by_size(self, x):
    key = (x.shape[1], x.dtype)
    if key not in self.cache:
        self.cache[key] = torch.linspace(0, 1, x.shape[1])[:, None]
    return self.a(x) * self.cache[key]


@functools.lru_cache
def _ramp(length):
    return torch.arange(length).float().cos()[:, None]


@pattern("size", keeps_shape=True)
def memoised_function(self, x):
    return self.a(x) * _ramp(x.shape[1])


@pattern("size", keeps_shape=True)
def numpy_on_values(self, x):
    values = self.a(x).detach().cpu().numpy()
    scaled = np.clip(values / (np.max(np.abs(values), axis=-1, keepdims=True) + 1), -0.4, 0.4)
    return torch.tensor(scaled.astype(np.float32) * np.arange(8, dtype=np.float32))


@pattern("size", keeps_shape=True)
def numpy_on_sizes(self, x):
    angles = np.arange(x.shape[1])[:, None] / np.power(100, np.arange(8) / 8)
    table = np.zeros((x.shape[1], 8))
    table[:, 0::2], table[:, 1::2] = np.sin(angles[:, 0::2]), np.cos(angles[:, 1::2])
    return self.a(x) / np.sqrt(x.shape[1]) + torch.FloatTensor(table)


@torch.compile
def _compiled(x):
    return x * x.sigmoid()


@pattern("mode", keeps_shape=True)
def compiled_and_autocast(self, x):
    with torch.autocast("cuda", dtype=torch.float16):
        x = _compiled(self.a(x))
    with torch.autocast("cpu", enabled=False), torch.no_grad():
        return self.b(x.float())


@pattern(None, keeps_shape=True)
def changes_its_input(self, x):
    x -= 0.5
    x[:, :, 0] = 1
    return self.a(x)


@pattern("operator", keeps_shape=True)
def gradient_of_energy(self, x):
    with torch.enable_grad():
        x = x.detach().requires_grad_(True)
        energy = self.b(F.silu(self.a(x))).sigmoid().square().sum()
        return torch.autograd.grad(energy, x, create_graph=True)[0]


@pattern("loop")
def stop_before_appending(self, x):
    state, frames = x.mean(1).tanh().abs() + 0.1, []
    for _ in range(50):
        state = state * 1.5
        if state.max() > 30:
            break
        frames.append(self.a(state))
    return torch.stack(frames, 1)


_GRIDS = {}


@pattern("size", keeps_shape=True)
def cache_in_a_global(self, x):
    if x.shape[1] not in _GRIDS:
        _GRIDS[x.shape[1]] = torch.arange(x.shape[1])[:, None] / 7
    return self.a(x) + _GRIDS[x.shape[1]]


@pattern("assertion", keeps_shape=True)
def assert_on_item(self, x):
    assert x.square().min().item() >= 0
    return self.a(x)


@pattern("branch", keeps_shape=True)
def dict_keyed_by_size(self, x):
    return self.a(x) * {6: 1.0, 17: 2.0}.get(x.shape[1], 3.0)


@pattern("branch")
def size_among_the_keys_of_a_local(self, x):
    gains = {6: 1.0, 310: 2.0}
    length = x.shape[1]
    if length in gains:
        x = x * gains[length]
    return self.a(x)


@pattern("branch")
def match_on_the_shape(self, x):
    match x.shape:
        case (1, 1, _):
            return self.a(x)
        case (_, 9 | 17, _):
            return self.b(x)
    return x + 1


@pattern("loop")
def while_in_a_generic_function[T](self, x: T) -> T:
    x = self.a(x)
    while x.abs().max() > 0.1:
        x = x / 2
    return x


@pattern("branch", keeps_shape=True)
def isinstance_of_a_size(self, x):
    length = x.shape[1]
    return self.a(x) if isinstance(length, int) and length > 200 else x


@pattern("branch", keeps_shape=True)
def layer_picked_by_a_value(self, x):
    return self.experts[:3][int(x[0, 0, :3].argmax())](x)


@pattern("size", keeps_shape=True)
def sizes_in_text_and_tensors(self, x):
    self.slot = f"{x.shape[1]:4d} {x.mean().item():.2f}"
    return self.a(x) * torch.Tensor([*divmod(x.shape[1], 4)]).sum()


@pattern("loop", keeps_shape=True)
def loop_over_unique_values(self, x):
    labels, out = self.a(x).argmax(-1), torch.zeros_like(x)
    for label in labels.unique():
        out = out + (labels == label)[..., None] * x[labels == label].mean(0)
    return out


@pattern("operator")
def sigmoid_far_below_zero(self, x):
    return (self.a(x.tanh()) - 25).sigmoid()


@pattern("branch", keeps_shape=True)
def causal_flag_from_a_size(self, x):
    heads = x[:, None]
    return F.scaled_dot_product_attention(
        heads, heads, heads, is_causal=x.shape[1] > 1 and self.enabled is not None
    )[:, 0]


@pattern("loop")
def slice_of_a_filled_list(self, x):
    states = [x[:, 0] * 0]
    for step in x.unbind(1):
        states.append(self.gru(step, states[-1]))
    return torch.stack(states[:-1], 1), torch.stack(states[-2:], 1), torch.stack(states[1:], 1)


@pattern("loop", keeps_shape=True)
def counted_from_the_end(self, x):
    steps = x.unbind(1)
    return torch.stack([self.a(steps[-1 - k]) for k in range(x.shape[1])], 1)


@pattern("loop")
def while_that_steps_in_its_test(self, x):
    while (x := x / 2).abs().max() > 0.3:
        if x.sum() > 0:
            continue
        x = x * 0.9
    return x


class _Shrinker:
    def __init__(self):
        self.__factor = 0.5

    def shrink(self, x):
        while x.abs().max() > 0.3:
            x = x * self.__factor
        return x if isinstance(self, _Shrinker) else None


@pattern("loop")
def while_with_private_names(self, x):
    return _Shrinker().shrink(x)
