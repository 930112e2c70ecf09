"""gpt-oss's checkpoints, whose experts are MXFP4."""

import pytest
import torch
from safetensors.torch import save_file

import estoc

transformers = pytest.importorskip("transformers")


def test_gpt_oss_loads_with_its_experts_packed(tmp_path):
    sizes = {"hidden_size": 64, "intermediate_size": 96, "head_dim": 16, "vocab_size": 50}
    counts = {"num_hidden_layers": 1, "num_local_experts": 5, "num_experts_per_tok": 2}
    config = transformers.GptOssConfig(**sizes, **counts, num_attention_heads=2, num_key_value_heads=1)
    dense, stored = transformers.GptOssForCausalLM(config).eval().requires_grad_(False), {}
    for name, tensor in dense.state_dict().items():
        if ".experts." in name:
            tensor.normal_(std=0.5)
        if name.endswith(("gate_up_proj", "down_proj")):
            packed = estoc.quantize(tensor.mT, "mxfp4")
            tensor.copy_(packed.dequantize().mT)
            stored[f"{name}_blocks"] = packed.data.unflatten(-1, (-1, 16))
            stored[f"{name}_scales"] = packed.scales.view(torch.uint8)
        else:
            stored[name] = tensor

    tokens = torch.randint(50, (2, 7))
    for name in ("published", "saved"):
        save_file(stored, path := tmp_path / f"{name}.safetensors")
        with estoc.nn.empty_weights():
            model = transformers.GptOssForCausalLM(config).eval()
        estoc.load_model(model, path)
        assert model.model.layers[0].mlp.experts.down_proj.local().format.name == "mxfp4"
        with torch.no_grad():
            torch.testing.assert_close(model(tokens).logits, dense(tokens).logits, rtol=1e-4, atol=1e-5)
        stored = model.state_dict()
