from pathlib import Path

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from priming.core.data.dataset import Dataset
from priming.core.data.folders import choose_shards
from priming.core.data.prefetch import prefetch


class Numbers(Dataset):
    def __init__(self, sizes):
        self.groups = np.random.default_rng(0).permutation(np.repeat(np.arange(len(sizes)), sizes))

    def load(self, indices):
        raise NotImplementedError


SIZES = st.lists(st.integers(1, 12), min_size=1, max_size=6)


@given(SIZES, st.integers(1, 40))
def test_each_epoch_has_every_sample_once(sizes, batch):
    dataset = Numbers(sizes)
    stream = np.concatenate([dataset.draw_samples(0, step, batch) for step in range(len(dataset))])
    assert (np.sort(stream.reshape(batch, len(dataset))) == np.arange(len(dataset))).all()


@given(SIZES, st.integers(1, 8), st.integers(1, 16), st.integers(0, 99))
def test_groups_share_a_condition_and_repeat_only_when_they_must(sizes, count, size, step):
    dataset = Numbers(sizes)
    indices = dataset.draw_groups((0, step), count, size)
    conditions = dataset.groups[indices]
    assert indices.shape == (count, size) and (conditions == conditions[:, :1]).all()
    assert len(set(conditions[:, 0])) == min(count, len(sizes))
    for row, condition in zip(indices, conditions[:, 0], strict=True):
        assert len(set(row)) == min(size, sizes[condition])


@given(st.integers(0, 3))
def test_prefetch_keeps_the_order_and_reads_only_a_little_ahead(workers):
    source = iter(range(100))
    results = prefetch(lambda x: -x, source, workers)
    assert [next(results) for _ in range(5)] == [0, -1, -2, -3, -4]
    assert next(source) <= 5 + 2 * workers


def test_shards_named_for_their_sources_all_train():
    root = Path("data")
    sources = [root / f"{name}.tar" for name in ("dalle3", "geneval_train", "text_1")]
    assert choose_shards(root, sources, held_out=False)[1] == sources
    assert choose_shards(root, [*sources, root / "a-train-00.tar", root / "val.tar"], True)[1:] == (
        [root / "val.tar"],
        True,
    )
