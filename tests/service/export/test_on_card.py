import pytest

from support.records import GATHER, LONG_SUM, TWO_STEPS, exported_main, first_schedule, record
from support.workloads import needs_card

pytestmark = needs_card


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


def small_integers(torch, *shape):
    return torch.randint(-2, 3, shape, device="cuda").float()


def test_graphs_captured_on_one_stream_replay_on_two_at_once(torch):
    main, sides = exported_main(record(LONG_SUM, "cuda")), []
    for _ in range(2):
        x, y = small_integers(torch, 2, 2**20), small_integers(torch, 50, 4)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            for row in y:
                main(x, row[:2])
        sides.append((torch.cuda.Stream(), graph, x, y))
    for stream, graph, *_ in sides * 10:
        with torch.cuda.stream(stream):
            graph.replay()
    torch.cuda.synchronize()
    assert all((y[:, :2] == x.sum(1)).all() for *_, x, y in sides)


def test_several_kernels_at_changing_sizes(torch):
    main = exported_main(record(TWO_STEPS, "cuda", ({"n": 4096}, first_schedule(TWO_STEPS, "cuda", n=4096))))
    for rows in (3, 20_000, 0, 77):
        main(x := small_integers(torch, rows, 32), y := torch.empty_like(x))
        assert torch.equal(y, (x * x.sum(0)).sum(1).flip(0)[:, None] + x.sum(0))


def test_an_index_out_of_range_is_raised_at_once_or_after_a_replay(torch):
    main, table, y = exported_main(record(GATHER, "cuda")), small_integers(torch, 50, 64), small_integers(torch, 8, 64)
    rows = torch.arange(8, dtype=torch.int32, device="cuda")
    with pytest.raises(IndexError):
        main(table, rows + 45, y)
    main(table, rows, y)
    assert torch.equal(y, table[:8])
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        main(table, rows, y)
    rows += 45
    graph.replay()
    torch.cuda.synchronize()
    with pytest.raises(IndexError, match="replay"):
        main.check()
