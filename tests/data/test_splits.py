from pathlib import Path

import pytest

from fewshot_gp.data.splits import Split
from fewshot_gp.errors import FewShotError

SPLIT = Split.from_groups({name: [Path(f"{name}/{n}") for n in range(size)] for name, size in [("b", 9), ("a", 6)]})


@pytest.mark.parametrize("seed", range(5))
def test_shots_are_distinct_labelled_rightly_and_nested(seed):
    few, more = SPLIT.k_shot(2, seed), SPLIT.k_shot(5, seed)
    assert len(set(more.paths)) == 10
    assert [path.parent.name for path in more.paths] == [more.classes[label] for label in more.labels]
    assert set(few.paths) < set(more.paths)


def test_the_seed_decides_the_shots():
    assert SPLIT.k_shot(3, 0) == SPLIT.k_shot(3, 0) != SPLIT.k_shot(3, 1)


def test_a_small_class_is_named():
    with pytest.raises(FewShotError, match=r"7 a class, but a has 6\. Lower --data.shots"):
        SPLIT.k_shot(7, 0)
