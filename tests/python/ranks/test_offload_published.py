"""Offloads models of transformers, peft and bitsandbytes, against the same models resident."""

import pytest
import torch
from torch import nn

import lockstep
from offloading import assert_equal, gradients, streamed_and_poisoned  # noqa: F401

peft = pytest.importorskip("peft")
transformers = pytest.importorskip("transformers")


def llama():
    sizes = {"hidden_size": 16, "intermediate_size": 40, "num_hidden_layers": 3, "vocab_size": 50}
    config = transformers.LlamaConfig(num_attention_heads=2, tie_word_embeddings=True, **sizes)
    return transformers.LlamaForCausalLM(config)


def with_lora(model, **options):
    torch.manual_seed(1)
    return peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules="all-linear", **options))


@pytest.fixture
def published(world, folder):
    model = llama()
    if world.rank == 0:
        model.save_pretrained(folder, max_shard_size=8000)
    world.barrier()
    return folder


@pytest.mark.parametrize("adapters", ["before", "after"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_meta_model_is_filled_as_from_pretrained_would(adapters, dtype, world, published):
    resident = transformers.AutoModelForCausalLM.from_pretrained(published, dtype=dtype)
    resident = with_lora(resident).to(world.device)
    with torch.device("meta"):
        model = llama()
    model = with_lora(model) if adapters == "before" else model
    lockstep.offload(model, world, weights=published, dtype=dtype, max_device_bytes=12000)
    model = with_lora(model) if adapters == "after" else model

    ours, theirs = (peft.get_peft_model_state_dict(each) for each in (model, resident))
    assert all(each.any() == ("lora_A" in name) for name, each in ours.items())
    theirs = {name: torch.randn_like(each) for name, each in theirs.items()}
    tokens = torch.randint(50, (2, 6 + world.rank)).to(world.device)
    for each in model, resident:
        peft.set_peft_model_state_dict(each, theirs)
        each.gradient_checkpointing_enable()
        each.train()(tokens, labels=tokens).loss.backward()
    assert_equal(gradients(model), gradients(resident))
    steps = {"max_new_tokens": 2 + world.rank, "do_sample": False}
    assert_equal(*(each.eval().generate(input_ids=tokens, **steps) for each in (model, resident)))


def test_a_new_head_gets_initial_values_once_it_is_ignored(world, published):
    with torch.device("meta"):
        model = transformers.LlamaForSequenceClassification(llama().config)
    with pytest.raises(lockstep.Error, match=r'lacks.*\n.*ignore=\["score."\]'):
        lockstep.offload(model, world, weights=published)
    assert all(each.is_meta and each.requires_grad for each in model.parameters())
    lockstep.offload(model, world, weights=published, ignore=["score."])
    assert 0.01 < model.score.weight.std() < 0.04


@pytest.mark.filterwarnings("ignore:.*tie")
def test_a_tied_head_that_an_adapter_trains_whole(world, published):
    with torch.device("meta"):
        model = llama()
    lockstep.offload(with_lora(model, modules_to_save=["lm_head"]), world, weights=published)
    expected = transformers.AutoModelForCausalLM.from_pretrained(published).lm_head.weight
    assert model.lm_head.modules_to_save["default"].weight.requires_grad
    assert_equal(model.lm_head.modules_to_save["default"].weight, expected)


def test_the_mode_the_types_and_the_options_to_generate(world, folder):
    config = transformers.T5Config(
        vocab_size=9, d_model=8, d_kv=4, d_ff=8, num_layers=1, num_heads=2
    )
    saved = transformers.T5ForConditionalGeneration(config)
    saved.generation_config.eos_token_id = [2, 7]
    if world.rank == 0:
        saved.save_pretrained(folder)
    world.barrier()
    expected = type(saved).from_pretrained(folder, dtype=torch.float16)
    with torch.device("meta"):
        model = type(saved)(config)
    lockstep.offload(model, world, weights=folder, dtype=torch.float16)
    assert_equal(model.state_dict(), expected.state_dict())
    assert not model.training and model.generation_config.eos_token_id == [2, 7]


def test_names_that_transformers_changes_on_loading(world, folder):
    text = {**llama().config.to_dict(), "tie_word_embeddings": False}
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "image_size": 8}
    vision = transformers.CLIPVisionConfig(num_attention_heads=2, patch_size=4, **sizes)
    config = transformers.LlavaConfig(vision_config=vision, text_config=text)
    resident = transformers.LlavaForConditionalGeneration(config)
    if world.rank == 0:
        resident.save_pretrained(folder)
    world.barrier()
    assert "language_model.lm_head.weight" in lockstep._core.names_in_files(folder)
    with torch.device("meta"):
        model = transformers.LlavaForConditionalGeneration(config)
    lockstep.offload(model, world, weights=folder)
    assert_equal(model.state_dict(), resident.state_dict())
    assert_equal(dict(model.named_buffers()), dict(resident.named_buffers()))


def test_four_bit_weights(world):
    if world.device.type != "cpu":
        pytest.skip("the mock cannot run the kernels of bitsandbytes")
    bitsandbytes = pytest.importorskip("bitsandbytes")

    def quantised():
        torch.manual_seed(0)
        layers = [bitsandbytes.nn.Linear4bit(64, 64, quant_type="nf4") for _ in range(5)]
        return nn.Sequential(nn.Linear(64, 64), *layers).to("cpu")

    model, resident = quantised(), quantised()
    lockstep.offload(model, world, max_device_bytes=64 * 32)
    with pytest.raises(RuntimeError, match=r"the offloaded weight '3.weight'"):
        model[3].weight.data_ptr()
    x = torch.randn(3, 64)
    for each in model, resident:
        each(x).square().sum().backward()
    assert_equal(gradients(model), gradients(resident))
