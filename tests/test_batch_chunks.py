"""A batch size that passes through compiled code is probed where the result changes."""

import pytest
from test_batch_conditions import list_probed_batches


@pytest.mark.parametrize(
    ("condition", "expected_batches"),
    [
        (lambda model, x: any(range(0, len(x), model.limit)), [1235, 1236]),
        (lambda model, x: any(range(model.limit, x.shape[0])), [1235, 1236]),
        (lambda model, x: divmod(len(x), model.limit)[0], [1234, 1235]),
        (lambda model, x: -(-len(x) // model.limit), [1235, 1236]),
        (lambda model, x: x.split(model.limit)[1:], [1235, 1236]),
        (lambda model, x: x[model.limit :].any(), [1235, 1236]),
        (lambda model, x: x[:, : model.limit].any() and isinstance(range(3), range), []),
    ],
)
def test_the_second_chunk_is_probed(condition, expected_batches, tmp_path):
    assert [n for n in list_probed_batches(condition, tmp_path) if n > 3] == expected_batches
