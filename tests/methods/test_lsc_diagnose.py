"""The separability probe, its tests and verdicts, the readers of episodes, and `frism diagnose`."""

import json

import numpy as np
import pytest
import scipy.stats
from scipy.spatial.distance import cosine
from sklearn.neighbors import NearestCentroid, NearestNeighbors
from sklearn.preprocessing import normalize
from statsmodels.stats.contingency_tables import mcnemar

import frism_jax
from frism_jax.data.episode_readers import read_episodes
from frism_jax.data.episodes import Episode, Side, parse_label
from frism_jax.data.synthetic import bongard
from frism_jax.methods.lsc import contrastive, verdicts
from frism_jax.methods.lsc.probing import Outcome
from frism_jax.recipes import EpisodeOptions
from tests.helpers import oracle, tiny
from tests.helpers.cli import frism

SIDES = np.array([Side.SAME] * 6 + [Side.OTHER] * 6 + [Side.QUERY])


def clusters(rng, count=500):
    centres = rng.normal(size=(count, 2, 16))[:, [0] * 6 + [1] * 6 + [0]]
    return (centres + 2 * rng.normal(size=centres.shape)) * rng.uniform(0.1, 10, (count, 13, 1))


def test_the_probe_is_scikit_learns_nearest_centroid_by_cosine():
    episodes, expected = clusters(np.random.default_rng(0), 100), []
    for states in map(normalize, episodes):
        centroids = NearestCentroid().fit(states[:12], SIDES[:12]).centroids_
        (distances,), (order,) = NearestNeighbors(n_neighbors=2, metric="cosine").fit(centroids).kneighbors(states[12:])
        expected.append(np.diff(distances[np.argsort(order)])[0])
    np.testing.assert_allclose(contrastive.margin(episodes, SIDES), expected, atol=1e-12)
    assert 0.6 < np.mean(np.array(expected) > 0) < 0.99


def test_the_authors_centroid_is_the_mean_of_all_tokens_of_a_side():
    rng = np.random.default_rng(2)
    counts = rng.integers(1, 9, 13)
    tokens = [rng.uniform(0.1, 10) * rng.normal(size=(count, 16)) for count in counts]
    same, other, query = (np.concatenate(part).mean(axis=0) for part in (tokens[:6], tokens[6:12], tokens[12:]))
    states = np.array([image.mean(axis=0) for image in tokens])
    expected = cosine(query, other) - cosine(query, same)
    assert contrastive.margin(states, SIDES, counts) == pytest.approx(expected)
    assert contrastive.margin(states, SIDES) != pytest.approx(expected, abs=1e-3)


def test_shuffled_labels_give_chance_and_a_tie_is_wrong():
    rng = np.random.default_rng(1)
    shuffled = np.array([[*rng.permutation(SIDES[:12]), Side.QUERY] for _ in range(2000)])
    assert np.mean(contrastive.margin(clusters(rng, 2000), shuffled) > 0) == pytest.approx(0.5, abs=0.03)
    assert not contrastive.margin(np.ones((13, 4)), SIDES) > 0


def test_the_tests_are_scipys_and_the_margin_is_the_papers():
    first = [True] * 420 + [False] * 80
    second = [True] * 260 + [False] * 160 + [True] * 35 + [False] * 45
    table, found = [[260, 160], [35, 45]], verdicts.compare(first, second, range(500))
    expected = scipy.stats.chi2_contingency(table)
    assert (found["chi_squared"], found["chi_squared_p_value"]) == pytest.approx(expected[:2])
    assert found["mcnemar_p_value"] == pytest.approx(mcnemar(table, exact=True).pvalue, rel=1e-6, abs=0)
    assert verdicts.margin_of_error(0.84, 500) == pytest.approx(0.032, abs=5e-4)
    assert found["threshold"] == pytest.approx(np.hypot(0.03213, 0.04311), abs=1e-4) and found["significant"]
    assert verdicts.compare([True] * 9, second[:9], range(9))["chi_squared"] is None


@pytest.mark.parametrize(
    ("count", "ceiling", "final", "generative", "expected"),
    [
        (500, 0.84, 0.76, 0.59, "alignment_gap"),
        (500, 0.84, 0.94, 0.96, "better_separability"),
        (500, 0.84, 0.7, 0.96, "non_linear"),
        (500, 0.84, 0.84, 0.87, "at_ceiling"),
        (500, 0.52, 0.5, 0.5, "fails_to_see"),
        (40, 0.9, 0.9, 0.5, "too_few"),
    ],
)
def test_planted_cases_give_each_verdict(count, ceiling, final, generative, expected):
    shares = {"ceiling": ceiling, "final": final, "generative": generative}
    right = {name: (np.arange(count) < share * count).tolist() for name, share in shares.items()}
    assert verdicts.verdict(right, range(count)) == expected


def test_neither_few_groups_nor_the_commoner_label_earn_a_verdict():
    right = {
        name: (np.arange(500) < count).tolist() for name, count in zip(verdicts.MEASURES, (300, 300, 425), strict=True)
    }
    assert verdicts.verdict(right, [n % 5 for n in range(500)]) == "too_few"
    assert [verdicts.verdict(right, range(500), share) for share in (0.5, 0.85)] == ["non_linear", "at_ceiling"]


def outcome(is_positive, answer, group, query=None, category=""):
    episode = Episode((), (), query, is_positive, "", category=category, group=str(group))
    return Outcome(episode, [1, -1], "", True, answer, None, ())


def test_a_constant_answer_is_flagged():
    constant = verdicts.summary([outcome(bool(n % 2), True, n) for n in range(60)])
    assert constant["constant_answer"] and (constant["generative"], constant["ceiling"]) == (0.5, 1)
    assert not verdicts.summary([outcome(bool(n % 2), bool(n % 3), n) for n in range(60)])["constant_answer"]


def test_winogrounds_scores_need_both_choices_of_a_kind():
    items = ["1111", "1110", "1100", "0111", "1010"]  # Two text choices, then two image choices.
    outcomes = [
        outcome(True, right == "1", number, "a caption", kind)
        for number, item in enumerate(items)
        for kind, right in zip(["text", "text", "image", "image"], item, strict=True)
    ]
    found = verdicts.summary(outcomes)["winoground"]["generative"]
    assert {kind: own["value"] for kind, own in found.items()} == {"text": 0.6, "image": 0.4, "group": 0.2}


@pytest.mark.parametrize(
    ("reply", "steps", "expected"),
    [
        (" Cat_2.", False, True),
        ("category 1", False, False),
        ("cat_1 or cat_2", False, None),
        ("cat_12", False, None),
        ("It is not cat_1.", False, None),
        ("cat_1: blue. cat_2: red. I cannot tell.", True, None),
        ("cat_1: blue. cat_2: red. So cat_1.", True, False),
        ("The cat_2 images are red, unlike cat_1.\n**Conclusion:** cat\\_1", True, False),
        ("<think>cat_1?</think>cat_2", False, True),
    ],
)
def test_a_replys_label(reply, steps, expected):
    assert parse_label(reply, True, steps) is expected


def test_a_cut_reply_counts_only_if_it_has_given_its_answer():
    cut = ["The cat_2 images are red, and", "Comparing with cat_1, I", "cat_2, because", "The query is cat_1 since"]
    assert [parse_label(reply, False, False) for reply in cut] == [None, None, True, False]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("episodes")
    for number in range(14):
        (folder := root / "classes" / "ab"[number // 7]).mkdir(parents=True, exist_ok=True)
        tiny.noise_image(number).save(folder / f"{number}.png")
    (root / "openimages").mkdir()
    tiny.noise_image(0).save(root / "openimages/0.png")
    return root


NAMES = [f"classes/{'ab'[number // 7]}/{number}.png" for number in range(14)]
OURS = {"positives": NAMES[:2], "negatives": NAMES[7:9], "query": NAMES[2], "label": "positive"}
WINOGROUND = {"image_0": NAMES[0], "image_1": NAMES[1], "caption_0": "a dog bites", "caption_1": "bites a dog"}


def written(root, *rows):
    (root / "data.json").write_text(json.dumps(rows))
    return str(root / "data.json")


def read(data, **options):
    return read_episodes(EpisodeOptions(data=str(data), **options), 0)


def test_bongard_openworld_has_its_queries_last_on_each_side(root):
    first, second = read(written(root, {"imageFiles": NAMES, "concept": "dogs"}))
    assert [own.content.stem for own in (*first.positives, *first.negatives)] == [*"012345789", "10", "11", "12"]
    assert [(own.query.content.stem, own.is_positive) for own in (first, second)] == [("6", True), ("13", False)]
    assert first.group == second.group and first.concept == "dogs"


def test_bongard_hoi_is_cropped(root):
    boxes = [(NAMES[0], [5, 6, 25, 36]), ("openimages/0.png", [5, 5, 20, 15]), ("openimages/0.png", [0, 0, 40, 9])]
    side = [{"im_path": path, "crop_bbox": box} for path, box in boxes]
    episode, _ = read(written(root, [side, side, "ride++horse"]))
    assert [own.open().size for own in (*episode.positives, episode.query)] == [(20, 30), (24, 16), (50, 40)]
    np.testing.assert_array_equal(episode.positives[0].open(), np.asarray(tiny.noise_image(0))[6:36, 5:25])


def write_problem(folder, left, right):
    for side, seeds in (("left", left), ("right", right)):
        (folder / side).mkdir(parents=True)
        tiny.noise_image(99).save(folder / f"{side}.png")  # Bongard-RWR has a collage of each side there.
        for index, seed in enumerate(seeds):
            tiny.noise_image(seed).save(folder / side / f"{index}.png")


def test_bongard_rwr_holds_out_each_image_in_turn_and_never_shows_a_copy_of_it(tmp_path):
    write_problem(tmp_path / "2", [0, 1, 2], [3, 4, 5])
    write_problem(tmp_path / "10", [6, 7, 7], [8, 9, 10])
    episodes = read(tmp_path)
    assert [episode.concept for episode in episodes] == ["problem 2"] * 6 + ["problem 10"] * 4
    assert len({episode.query.key for episode in episodes}) == 10 and len({e.group for e in episodes}) == 2
    for episode in episodes:
        assert episode.is_positive == (episode.query.content.parent.name == "left")
        assert {picture.content.parent.name for picture in episode.positives} == {"left"}
        assert episode.query.key not in {picture.key for picture in (*episode.positives, *episode.negatives)}
    assert [len(episode.negatives) for episode in read(tmp_path, episodes=4, shots=1)] == [1] * 4
    (tmp_path / "3/left").mkdir(parents=True)
    with pytest.raises(frism_jax.InputError, match=r"3.left has 0 different images"):
        read(tmp_path)


def test_a_problems_sides_may_be_named_in_capitals(tmp_path):
    write_problem(tmp_path / "1", [0, 1], [2, 3])
    (tmp_path / "1/left").rename(tmp_path / "1/Left")
    (tmp_path / "1/right").rename(tmp_path / "1/RIGHT")
    assert [episode.query.content.parent.name for episode in read(tmp_path)] == ["Left", "RIGHT"] * 2


def test_a_problem_that_is_taken_for_a_class_or_passed_over_gets_a_warning(tmp_path, caplog):
    write_problem(tmp_path / "dataset/1", [0, 1], [2, 3])
    write_problem(tmp_path / "figures", [4, 5], [6, 7])
    assert len(read(tmp_path / "dataset")) == len(read(tmp_path / "figures", shots=1, episodes=4)) == 4
    assert not caplog.text

    (tmp_path / "figures/right").rename(tmp_path / "figures/other")
    read(tmp_path, shots=1, episodes=2)
    write_problem(tmp_path / "dataset/cats", [8, 9], [10, 11])
    assert len(read(tmp_path / "dataset")) == 4
    above, unnumbered = caplog.messages
    assert above.endswith(f"Pass --data {tmp_path / 'dataset'}.")
    assert "cats has the folders left and right" in unnumbered and "a number as its name" in unnumbered


def test_by_default_all_positives_come_first_as_in_the_authors_code(root):
    (episode,) = read(written(root, OURS))
    assert episode.example(EpisodeOptions()).images == (*episode.positives, *episode.negatives, episode.query)


def test_drawn_episodes_are_balanced_and_never_show_their_query(root):
    episodes = read(root / "classes", shots=3, episodes=20)
    assert sum(own.is_positive for own in episodes) == 10 and episodes == read(root / "classes", shots=3, episodes=20)
    for own in episodes:
        side = own.positives if own.is_positive else own.negatives
        assert own.query not in side and {p.content.parent for p in side} == {own.query.content.parent}


def test_the_test_concepts_and_scenes_are_held_out():
    found = {split: bongard.contrasts(f"bongard:{split}:14") for split in ("validation", "test")}
    concepts = [{name for own in split for name in own.classes} for split in found.values()]
    keys = [{p.key for own in split for side in own.classes.values() for p in side} for split in found.values()]
    assert not concepts[0] & concepts[1] and not keys[0] & keys[1]
    assert {own.category for own in found["test"]} == {"atomic", "relational"}
    taught = {
        name: side
        for contrast in bongard.contrasts("bongard:test_taught:14")
        for name, side in contrast.classes.items()
    }
    assert taught.keys() == concepts[0] and {picture.key for side in taught.values() for picture in side} == keys[1]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (OURS | {"query": "gone.png"}, "2.*gone.png does not exist"),
        (OURS | {"negatives": []}, '2: "negatives" is missing or empty'),
        (OURS | {"label": "maybe"}, "the label is 'maybe'"),
        ({"imageFiles": NAMES[:13]}, "has 13 images"),
        ([[], [], "ride"], "the positive class has 0 images"),
    ],
)
def test_a_faulty_episode_is_named(root, row, message):
    with pytest.raises(frism_jax.InputError, match=message):
        read(written(root, OURS, row))


def test_only_the_named_split_is_read(root):
    data = written(root, OURS | {"split": "test"}, OURS | {"split": "train", "label": "negative"})
    assert [own.is_positive for own in read(data, data_split="train")] == [False]


def test_an_empty_class_is_named(tmp_path):
    for name in ("cats", "dogs"):
        (tmp_path / name).mkdir()
    with pytest.raises(frism_jax.InputError, match="cats"):
        read(tmp_path)


@pytest.mark.parametrize("family", tiny.mostly_slow(["qwen3_vl", "internvl", "llava_next"], "qwen3_vl"))
def test_the_pooled_states_are_transformers(vlms, root, family):
    for layout in ({}, {"layout": "interleaved", "query_first": True}):
        assert oracle.episode_error(vlms(family), data=written(root, OURS), **layout) < 1e-4


def test_the_authors_centroid_weighs_an_image_by_its_tokens(models, root):
    """The wide image has three tiles of four tokens, and the others have five."""
    tiny.noise_image(20, (68, 20)).save(root / "wide.png")
    data = written(root, OURS | {"positives": [NAMES[0], "wide.png"]})
    (outcome,) = oracle.probed(models.vlm, data=data, centroid="tokens", max_new_tokens=1)
    first, wide, *negatives, query = outcome.states()[0]
    expected = cosine(query, sum(negatives)) - cosine(query, 5 * first + 3 * wide)
    assert outcome.margins[0] == pytest.approx(expected, abs=1e-5)


def test_the_command_compares_two_models_and_encodes_each_image_once(models, root, tmp_path):
    frism_jax.merge(out=tmp_path / "merged", **models._asdict(), method="task_arithmetic", scale=0.3)
    words = ["--data", root / "classes", "--shots", 2, "--episodes", 12, "--max-new-tokens", 3, "--out", tmp_path / "o"]
    words += ["--set", "split_images=false", "--cache-dir", tmp_path / "cache"]
    done = frism("diagnose", tmp_path / "merged", "--against", models.vlm, *words, "--json")
    result = json.loads(done.stdout)
    assert result["verdict"] == "too_few" and "These are 12 in 12" in result["warnings"][0]
    assert result["difference"]["ceiling"]["value"] == 0 and len(result["by_layer"]) == 4
    assert len(list(tmp_path.glob("cache/*/features/*"))) == 14
    rows = [json.loads(line) for line in (tmp_path / "o/episodes.jsonl").read_text().splitlines()]
    assert np.mean([row["final"] for row in rows]) == result["final"]
    assert (tmp_path / "o/report.html").read_text().count("<img") == 3


def test_winoground_pools_its_captions_tokens(models, root):
    keys = {"data": written(root, WINOGROUND), "split_images": False, "max_new_tokens": 2}
    outcomes = oracle.probed(models.vlm, **keys)
    table = tiny.tensors_of(models.vlm)["model.text_model.embed_tokens.weight"].float().numpy()
    ids = frism_jax.load(models.vlm).chat_format.tokenizer.encode("a dog bites", add_special_tokens=False)
    np.testing.assert_allclose(outcomes[0].states()[0, 1], table[ids].mean(axis=0), atol=1e-6)
    assert [own.episode.category for own in outcomes] == ["text", "text", "image", "image"]
    result = frism_jax.diagnose(models.vlm, **keys)
    assert result["verdict"] == "captions" and result["winoground"].keys() == {"ceiling", "final", "generative"}
