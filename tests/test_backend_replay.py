"""Device-graph replay needs no care from the caller."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F

from torch_tile import _explain

pytestmark = [
    pytest.mark.usefixtures("fresh_dynamo"),
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"),
    pytest.mark.parametrize("gpu", ["cuda"]),
]


def layers(x, w):
    for _ in range(3):
        x = F.layer_norm(x @ w, x.shape[-1:]) + x
    return x


def operands(gpu, rows=4):
    # Few rows and a long sum, so that blocks share the products through a workspace.
    return torch.randn(rows, 2048, device=gpu).half(), (torch.randn(2048, 2048, device=gpu) / 45).half()


def assert_right(result, *args):
    expected = layers(*(each.double() for each in args))
    assert (result - expected).norm() <= 2 * (layers(*args) - expected).norm()


@pytest.fixture
def replays():
    runs = []
    _explain.listeners.append(runs)
    yield lambda: sum(executor.replays() for executor in set(runs))
    _explain.listeners.pop()


def test_results_survive_and_new_weights_are_seen(gpu, replays):
    compiled = torch.compile(layers, backend="tile")
    x, w = operands(gpu)
    calls = []
    for turn in range(8):
        if turn % 3 == 0:
            x, w = operands(gpu)
        w.neg_()
        calls.append((compiled(x, w), x, w.clone()))
    for call in calls:
        assert_right(*call)
    assert replays() == 7


def test_a_mode_turns_it_off(gpu, replays):
    compiled = torch.compile(layers, backend="tile", mode="max-autotune-no-cudagraphs")
    args = operands(gpu)
    for _ in range(3):
        assert_right(compiled(*args), *args)
    assert replays() == 0


def test_the_callers_own_capture(gpu):
    compiled = torch.compile(lambda x, w: (layers(x, w), torch.rand_like(x)), backend="tile")
    x, w = operands(gpu)
    for _ in range(3):
        compiled(x, w)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y, noise = compiled(x, w)
    graph.replay()
    before = noise.clone()
    x.normal_()
    graph.replay()
    assert_right(y, x, w)
    assert not torch.equal(noise, before)


def test_threads_on_streams_of_their_own(gpu, replays):
    compiled = torch.compile(layers, backend="tile")
    compiled(*operands(gpu))

    def work(_):
        with torch.cuda.stream(torch.cuda.Stream()):
            calls = [(compiled(*args), *args) for args in (operands(gpu) for _ in range(10))]
            for call in calls:
                assert_right(*call)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))
    assert replays() > 0


def test_no_memory_is_held_for_shapes_that_vary(gpu, replays):
    compiled = torch.compile(layers, backend="tile")
    x, w = operands(gpu, 48)
    layers(x, w)
    before = torch.cuda.memory_allocated()
    for rows in range(2, 48):
        for _ in range(3):
            y = compiled(x[:rows], w)
        torch.testing.assert_close(y, layers(x[:rows], w), atol=0.03, rtol=0.01)
    del y
    assert torch.cuda.memory_allocated() <= before
    assert replays() == 2 * 46
