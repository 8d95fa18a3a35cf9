import copy

import pytest
import torch

import lockstep
from training import assert_same, sgd, share

pytestmark = pytest.mark.full


@pytest.fixture
def transformers():
    return pytest.importorskip("transformers")


def test_a_model_output_is_gathered_as_one(world, transformers):
    kind = transformers.modeling_outputs.SequenceClassifierOutput
    output = kind(logits=torch.full((2, 1), world.rank), hidden_states=(torch.ones(2, 3),))
    gathered = lockstep.gather_concatenated(world, output)
    assert type(gathered) is kind
    assert gathered.logits.flatten().tolist() == sorted(list(range(world.size)) * 2)
    assert (gathered.loss, gathered[1][0].shape) == (None, (2 * world.size, 3))


def test_peft_with_gradient_checkpointing_and_its_adapter(world, transformers, folder):
    peft = pytest.importorskip("peft")
    config = transformers.LlamaConfig(
        vocab_size=20,
        hidden_size=8,
        intermediate_size=8,
        num_hidden_layers=2,
        num_attention_heads=2,
    )
    base = transformers.LlamaForCausalLM(config).train()
    model = peft.get_peft_model(copy.deepcopy(base), peft.LoraConfig(r=2, init_lora_weights=False))
    reference, tokens = copy.deepcopy(model), torch.randint(20, (7, 5))

    def loss_of(model, tokens):
        logits = model(tokens[:, :-1], use_cache=False).logits
        return torch.nn.functional.cross_entropy(logits.mT, tokens[:, 1:])

    loss_of(reference, tokens).backward()
    model.to(world.device).gradient_checkpointing_enable()
    own = share(tokens, world).to(world.device)
    parallel = lockstep.DataParallel(model, world)
    parallel.backward(loss_of(model, own), len(own))
    for each in model, reference:
        sgd(each.parameters()).step()
    # Llama's normalisation computes in float32.
    assert_same(model, reference, 1e-7)
    lockstep.save_weights(folder / "adapter", model, world, adapter_only=True, lora_alpha=8)
    assert_same(peft.PeftModel.from_pretrained(base, folder / "adapter"), model, 1e-7)
