from collections import Counter

from fewshot_gp._util.seeding import balanced_subset


def test_a_subset_is_seeded_and_as_even_as_the_classes_allow():
    labels = [0] * 50 + [1] * 2 + [2] * 30
    rows = balanced_subset(labels, 12, seed=0)
    assert Counter(labels[row] for row in rows) == {0: 5, 1: 2, 2: 5}
    assert rows == balanced_subset(labels, 12, seed=0) != balanced_subset(labels, 12, seed=1)
    assert balanced_subset(labels, 100, seed=0) == list(range(82))
