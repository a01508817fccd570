import torch
from dstl_models.features.matching import match
from hypothesis import given
from hypothesis import strategies as st

seeds = st.integers(0, 10**6)


def directions(seed, *counts):
    """Random vectors that lie about 1 apart, as classes do."""
    generator = torch.Generator().manual_seed(seed)
    return [torch.randn(count, 400, generator=generator) / 800**0.5 for count in counts]


@given(seeds, st.lists(st.integers(0, 5), min_size=1, max_size=20))
def test_any_share_of_the_classes_is_found(seed, classes):
    means, shift, own = directions(seed, 6, 1, len(classes))
    assert match(means, means[classes] + 0.8 * shift + 0.4 * own).tolist() == classes


@given(seeds)
def test_a_shift_towards_one_class_is_undone(seed):
    (means,) = directions(seed, 4)
    moved = means + 0.8 * (means[0] - means[1])
    assert torch.cdist(moved, means).argmin(1)[1] == 0
    assert match(means, moved).tolist() == [0, 1, 2, 3]


@given(seeds, st.integers(0, 1))
def test_healthy_machines_that_differ_stay_healthy(seed, faults):
    means, own = directions(seed, 4, 9 + faults)
    classes = [0] * 9 + [2] * faults
    assert match(means, means[classes] + 1.2 * own).tolist() == classes


def test_a_dead_sensor_does_not_sway_the_others():
    (means,) = directions(0, 4)
    dead = 100 * (means[0] - means[1])
    assert match(means, torch.cat([means, dead[None]]))[:4].tolist() == [0, 1, 2, 3]
