"""transformers' models, small and with random weights, on estoc's layers and attention."""

import copy

import pytest
import torch

import estoc

transformers = pytest.importorskip("transformers")

SIZES = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 4}
SIZES |= {"vocab_size": 99, "num_key_value_heads": 2, "head_dim": 16, "initializer_range": 0.2}
CONFIGS = {
    "gpt2": {"n_embd": 64, "n_layer": 2, "n_head": 4, "vocab_size": 99, "initializer_range": 0.2},
    "llama": SIZES | {"tie_word_embeddings": True},
    "gemma2": SIZES | {"sliding_window": 4, "attn_logit_softcapping": 1.0},
    "gpt_oss": SIZES | {"sliding_window": 4, "num_local_experts": 2, "num_experts_per_tok": 1},
}


def make(name, attention):
    config = transformers.AutoConfig.for_model(
        name, **CONFIGS[name], pad_token_id=0, bos_token_id=1, eos_token_id=None
    )
    return transformers.AutoModelForCausalLM.from_config(config, attn_implementation=attention).eval()


@pytest.mark.parametrize("name", CONFIGS)
def test_logits_gradients_and_generation(name):
    estoc.nn.register_attention()
    stock, ours = make(name, "eager"), make(name, "estoc")
    estoc.convert(ours).load_state_dict(stock.state_dict())
    tokens = torch.randint(2, 99, (2, 9))
    padded = torch.ones_like(tokens)
    padded[0, :3] = 0
    for mask in (torch.ones_like(tokens), padded):
        logits = [model(tokens, attention_mask=mask).logits[mask.bool()] for model in (ours, stock)]
        torch.testing.assert_close(*logits, atol=1e-4, rtol=1e-4)
        pairs = zip(logits, (ours, stock), strict=True)
        grads = [torch.autograd.grad(y.square().mean(), list(model.parameters())) for y, model in pairs]
        torch.testing.assert_close(*grads, atol=1e-4, rtol=1e-4)
        for cache in ("dynamic", "static"):
            arguments = {"attention_mask": mask, "max_new_tokens": 4, "cache_implementation": cache}
            assert torch.equal(ours.generate(tokens, **arguments), stock.generate(tokens, **arguments))


@pytest.mark.parametrize("name", ["gpt2", "llama"])
def test_a_quantised_model_saves_loads_and_compiles(name, tmp_path):
    estoc.nn.register_attention()
    stock, tokens = make(name, "estoc"), torch.randint(2, 99, (2, 9))
    model = estoc.convert(copy.deepcopy(stock), "int8_row")
    logits = model(tokens).logits
    assert 0 < (logits - stock(tokens).logits).norm() < 0.1 * logits.norm()
    model.save_pretrained(tmp_path)
    with estoc.nn.empty_weights():
        empty = make(name, "estoc")
    assert torch.equal(estoc.load_model(empty, tmp_path)(tokens).logits, logits)
    torch.compiler.reset()
    assert torch.equal(torch.compile(model, backend="eager", fullgraph=True)(tokens).logits, logits)


def test_position_biases_and_cross_attention():
    estoc.nn.register_attention()
    sizes = {"d_model": 32, "d_ff": 64, "d_kv": 8, "num_layers": 1, "num_heads": 4, "vocab_size": 99}
    stock, ours = (
        transformers.AutoModel.from_config(transformers.T5Config(**sizes), attn_implementation=name).eval()
        for name in ("eager", "estoc")
    )
    estoc.convert(ours).load_state_dict(stock.state_dict())
    tokens, mask = torch.randint(2, 99, (2, 9)), torch.arange(9) < torch.tensor([[6], [9]])
    found, wanted = (model(tokens, mask, tokens[:, :5]).last_hidden_state for model in (ours, stock))
    torch.testing.assert_close(found, wanted, atol=1e-4, rtol=1e-4)


def pair(kind, config):
    estoc.nn.register_attention()
    stock, ours = (
        kind.from_config(copy.deepcopy(config), attn_implementation=name).eval()
        for name in ("eager", "estoc")
    )
    ours.load_state_dict(stock.state_dict())
    return ours, stock


@pytest.mark.parametrize("name", ["bloom", "splinter"])
def test_models_that_do_not_know_sdpas_masks(name):
    """BLOOM adds its mask to scores of its own. Splinter does not say that it is not causal."""
    models = pair(transformers.AutoModel, transformers.AutoConfig.for_model(name, **SIZES))
    tokens = torch.randint(2, 99, (2, 9))
    for lengths in ([[9], [9]], [[6], [9]]):
        mask = torch.arange(9) < torch.tensor(lengths)
        found, wanted = (model(tokens, attention_mask=mask.long())[0][mask] for model in models)
        torch.testing.assert_close(found, wanted, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", CONFIGS)
def test_causality_alone_needs_no_mask(name):
    estoc.nn.register_attention()
    config, embeddings = make(name, "estoc").config, torch.zeros(1, 9, 64)
    assert transformers.masking_utils.create_causal_mask(config, embeddings, None, None) is None


def test_layers_that_see_only_the_last_queries():
    sizes = {
        "num_kv_shared_layers": 1,
        "layer_types": ["full_attention"] * 2,
        "vocab_size_per_layer_input": 99,
    }
    config = transformers.AutoConfig.for_model("gemma4_text", **SIZES, **sizes)
    tokens = torch.randint(2, 99, (2, 9))
    models = pair(transformers.AutoModelForCausalLM, config)
    found, wanted = (model(tokens, logits_to_keep=3).logits for model in models)
    torch.testing.assert_close(found, wanted, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("name", ["block_indices", "sinks"])
def test_an_argument_that_would_be_ignored_is_refused(name):
    estoc.nn.register_attention()
    q = torch.randn(1, 2, 4, 16)
    with pytest.raises(estoc.UnsupportedError, match=name):
        transformers.AttentionInterface()["estoc"](torch.nn.Module(), q, q, q, None, **{name: q})


def test_t5s_packed_output_layer_stays_in_float32(tmp_path):
    config = transformers.T5Config(d_model=32, d_ff=64, d_kv=8, num_layers=1, num_heads=4, vocab_size=99)
    model, tokens = transformers.T5EncoderModel(config), torch.randint(2, 99, (2, 9))
    model.encoder.block[0].layer[1].DenseReluDense.wo.weight.data *= 1e6
    model.save_pretrained(tmp_path)
    stock = transformers.T5EncoderModel.from_pretrained(tmp_path, dtype=torch.float16)
    packed = estoc.convert(copy.deepcopy(stock), "int8_row")
    loaded = estoc.load_model(model.half().eval(), packed.state_dict())
    for each in (packed, loaded):
        torch.testing.assert_close(each(tokens)[0], stock(tokens)[0], atol=0.1, rtol=0)
