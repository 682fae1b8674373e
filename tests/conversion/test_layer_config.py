"""How a config follows the layers of a model when they are dropped, repeated or put in another order."""

import random

import pytest

from conversion.errors import InputError
from conversion.layer_config import LayerOrigin, with_decoder_layers


def test_every_layer_keeps_its_entries_of_the_config():
    rng = random.Random(0)
    for _ in range(50):
        models = []
        for depth in rng.choices(range(2, 7), k=3):
            lists = {"layer_types": [rng.random() for _ in range(depth)], "moe_layers": rng.sample(range(depth), 2)}
            models.append({"text_config": {"num_hidden_layers": depth, "eos_token_id": [1, 2]} | lists})
        picks = [(model, rng.randrange(2)) for model in rng.choices(models, k=rng.randint(1, 8))]
        origins = [LayerOrigin(model, model["text_config"]["num_hidden_layers"], layer) for model, layer in picks]
        mended = with_decoder_layers(models[0], models[0]["text_config"]["num_hidden_layers"], origins)["text_config"]
        assert (mended["num_hidden_layers"], mended["eos_token_id"]) == (len(picks), [1, 2])
        for index, (model, layer) in enumerate(picks):
            assert mended["layer_types"][index] == model["text_config"]["layer_types"][layer]
            assert (index in mended["moe_layers"]) == (layer in model["text_config"]["moe_layers"])


@pytest.mark.parametrize(
    "config",
    [{"first_k_dense_replace": 1}, {"num_dense_layers": 1}, {"num_kv_shared_layers": 1}, {"decoder_sparse_step": 2}],
)
def test_an_order_of_layers_that_the_config_cannot_state_is_refused(config):
    with pytest.raises(InputError, match=next(iter(config))):
        with_decoder_layers(config, 2, [LayerOrigin(config, 2, layer) for layer in (1, 0)])


def test_a_layer_keeps_its_entry_of_per_layer_config():
    config = {"num_hidden_layers": 12, "per_layer_config": {"05": {"head_dim": 512}, "11": {"head_dim": 64}}}
    mended = with_decoder_layers(config, 12, [LayerOrigin(config, 12, layer) for layer in (4, 5, 5, 6, 11)])
    assert mended["per_layer_config"] == {"1": {"head_dim": 512}, "2": {"head_dim": 512}, "4": {"head_dim": 64}}


def test_a_stored_layer_for_multi_token_prediction_is_not_counted():
    config = {"num_hidden_layers": 2, "num_nextn_predict_layers": 1, "mlp_layer_types": ["dense", "sparse"]}

    def mend(*layers):
        return with_decoder_layers(config, 3, [LayerOrigin(config, 3, layer) for layer in layers])

    grown = {"num_hidden_layers": 3, "mlp_layer_types": ["dense", "sparse", "sparse"]}
    assert mend(0, 1, 1) == grown | {"num_nextn_predict_layers": 0}
    assert mend(0, 1, 1, 2) == grown | {"num_nextn_predict_layers": 1}
    assert mend(0, 1, 2) == config
    with pytest.raises(InputError, match="can only be the last"):
        mend(0, 1, 2, 1)
