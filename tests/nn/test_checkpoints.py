"""What `load_model` gives is what was saved, and stays so."""

import copy

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

import estoc

TOKENS = torch.arange(6)[None]


def make(tied=False):
    model = nn.Sequential(nn.Embedding(50, 64), nn.Linear(64, 50, bias=False))
    if tied:
        model[1].weight = model[0].weight
    return model


def test_what_was_loaded_does_not_follow_its_file(tmp_path):
    saved, path = estoc.convert(make(), "nvfp4"), tmp_path / "model.safetensors"
    estoc.save_quantized({"0.weight": saved[0].weight, "1.weight": saved[1].weight.local()}, path)
    models = [estoc.load_model(make(), source) for source in (path, estoc.load_quantized(path))]
    path.write_bytes(bytes(path.stat().st_size))
    for model in models:
        assert torch.equal(model(TOKENS), saved(TOKENS))


@pytest.mark.parametrize("weights", [None, "nvfp4"])
def test_a_tie_gives_way_to_different_values(weights):
    saved = estoc.convert(make(), weights)
    assert torch.equal(estoc.load_model(make(tied=True), saved.state_dict())(TOKENS), saved(TOKENS))


def test_equal_values_leave_the_models_ties_as_they_are():
    state = make(tied=True).state_dict()
    tied = estoc.load_model(make(tied=True), {name: each.clone() for name, each in state.items()})
    assert tied[0].weight is tied[1].weight
    apart = estoc.load_model(make(), state)
    apart[0].weight.data.zero_()
    assert apart[1].weight.all()


def test_one_layer_cannot_take_two_values():
    layer = nn.Linear(4, 4)
    with pytest.raises(estoc.CheckpointError, match=r"1\.weight: it differs from 0\.weight"):
        estoc.load_model(nn.Sequential(layer, layer), nn.Sequential(layer, nn.Linear(4, 4)).state_dict())


def test_two_state_dicts_in_one_folder_are_refused(tmp_path):
    for name in "ab":
        save_file(estoc.convert(make(), "nvfp4").state_dict(), tmp_path / f"{name}.safetensors")
    with pytest.raises(estoc.CheckpointError, match="more than one file"):
        estoc.load_model(make(), tmp_path)


def test_loading_again_keeps_quantised_activations():
    model = estoc.convert(make(), "fp8_row", activations="fp8_row:e5m2")
    assert torch.equal(estoc.load_model(copy.deepcopy(model), model.state_dict())(TOKENS), model(TOKENS))


@pytest.mark.parametrize("name", ["gpt_neox", "mixtral"])
def test_models_that_are_published_in_another_layout(name, tmp_path):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "vocab_size": 50}
    config = transformers.AutoConfig.for_model(name, **sizes, num_attention_heads=2, num_key_value_heads=2)
    saved, model = (transformers.AutoModelForCausalLM.from_config(config).eval() for _ in range(2))
    estoc.convert(saved, "int8_row")
    for size in ("10KB", "1GB"):  # the second save leaves the first one's index behind
        saved.save_pretrained(tmp_path, max_shard_size=size)
        loaded = estoc.load_model(copy.deepcopy(model), tmp_path)
        torch.testing.assert_close(loaded(TOKENS).logits, saved(TOKENS).logits)
