"""Groups of connected examples, and the splits that a seed gives."""

from types import SimpleNamespace

from frism_jax.evaluate.splits import image_groups, split_by_image


def with_images(*names):
    """Returns stand-ins for examples. Each letter of a name is the key of one image."""
    return [SimpleNamespace(name=name, keys=list(name)) for name in names]


def names_of(groups):
    return [[example.name for example in group] for group in groups]


def test_a_later_example_joins_the_groups_of_its_images():
    groups = image_groups(with_images("a", "x", "b", "cd", "y", "bc", "da"))
    assert names_of(groups) == [["a", "b", "cd", "bc", "da"], ["x"], ["y"]]


def test_a_seed_keeps_giving_the_same_split():
    """A saved recipe must repeat its merge, and so its split."""
    examples = with_images("a", "b", "c", "d", "e", "f", "g", "ab")
    splits = split_by_image(examples, fraction=0.3, validate=True, seed=0, trained_keys={"f"})
    assert names_of(splits) == [["e", "f"], ["a", "b", "ab", "g"], ["d", "c"]]
