"""Published weights and real traces, between Python's libraries and Lockstep.

Run it with ./dev interop. It downloads about 2 GB of models from the Hugging Face Hub, once.
"""

import copy
import subprocess
from importlib import import_module
from pathlib import Path
from typing import Any

# By name, so that type checking needs neither these libraries nor stubs for them.
hub = import_module("huggingface_hub")
peft = import_module("peft")
pytest = import_module("pytest")
safetensors = import_module("safetensors.torch")
timm = import_module("timm")
torch = import_module("torch")
transformers = import_module("transformers")

# A model, its class or its output.
Model = Any

GPT2 = "distilbert/distilgpt2"
BERT = "distilbert/distilbert-base-uncased"
TOKENS = torch.tensor([[101, 2023, 2003, 1037, 3231, 102]])


def tool(*arguments: object, succeeds: bool = True) -> subprocess.CompletedProcess[str]:
    command = ["lockstep", "run", "-n", "2", "interop_tool", *map(str, arguments)]
    outcome = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert (outcome.returncode == 0) == succeeds, outcome.stderr
    return outcome


def published(name: str) -> Path:
    return Path(hub.snapshot_download(name, allow_patterns=["config.json", "model.safetensors"]))


def output_of(model: Model) -> Model:
    extra = {"decoder_input_ids": TOKENS} if model.config.is_encoder_decoder else {}
    # Loaded weights lie in the mapped file, and some processors round by their alignment there.
    return copy.deepcopy(model)(input_ids=TOKENS, **extra)[0]


def export(model: Model, path: Path) -> Path:
    """Traces a model of transformers inside a wrapper, as its users have to."""
    wrapper = torch.nn.Module()
    wrapper.net = model.eval()
    wrapper.forward = lambda tokens: model.get_input_embeddings()(tokens)
    torch.jit.trace(wrapper, TOKENS, check_trace=False).save(path)
    return path


def untrained(kind: Model, folder: Path) -> Model:
    return kind.from_config(transformers.AutoConfig.from_pretrained(folder))


def check_round_trip(name: str, kind: Model, work: Path, source: Path | None = None) -> str:
    """Loads the published weights into an untrained model, saves them, and has Python read that."""
    folder = published(name)
    outcome = tool(
        export(untrained(kind, folder), work / "model.pt"),
        *("--load", source or folder, "--save", work / "saved"),
        *("--prefix", "net.", "--config", folder / "config.json"),
    )
    ours, report = kind.from_pretrained(work / "saved", output_loading_info=True)
    assert not report["missing_keys"]
    assert torch.equal(output_of(ours), output_of(kind.from_pretrained(folder)))
    return outcome.stderr


def test_distilgpt2_with_its_masks_and_a_tied_head(tmp_path: Path) -> None:
    assert "attn.bias" in check_round_trip(GPT2, transformers.AutoModelForCausalLM, tmp_path)


def test_distilgpt2_in_shards(tmp_path: Path) -> None:
    kind = transformers.AutoModelForCausalLM
    kind.from_pretrained(published(GPT2)).save_pretrained(tmp_path / "in", max_shard_size="100MB")
    assert len(list((tmp_path / "in").glob("*.safetensors"))) > 1
    check_round_trip(GPT2, kind, tmp_path, tmp_path / "in")


def test_distilbert_into_the_bare_encoder(tmp_path: Path) -> None:
    assert "vocab_" in check_round_trip(BERT, transformers.AutoModel, tmp_path)


def test_distilbert_into_a_classifier_needs_the_option_that_the_error_names(tmp_path: Path) -> None:
    folder = published(BERT)
    model = untrained(transformers.AutoModelForSequenceClassification, folder)
    trace = export(model, tmp_path / "model.pt")
    message = tool(trace, "--load", folder, succeeds=False).stderr
    starts = message.split(".ignore = {")[1].split("}")[0].replace('"', "").split(", ")
    assert {"net.classifier.", "net.pre_classifier."} <= set(starts)
    tool(trace, "--load", folder, "--ignore", *starts)


def test_minilm(tmp_path: Path) -> None:
    check_round_trip("sentence-transformers/all-MiniLM-L6-v2", transformers.AutoModel, tmp_path)


def test_t5(tmp_path: Path) -> None:
    check_round_trip("google-t5/t5-small", transformers.AutoModelForSeq2SeqLM, tmp_path)


def test_bert_for_entities(tmp_path: Path) -> None:
    kind = transformers.AutoModelForTokenClassification
    assert "pooler" in check_round_trip("dslim/bert-base-NER", kind, tmp_path)


def test_resnet18(tmp_path: Path) -> None:
    folder = published("timm/resnet18.a1_in1k")
    images = torch.rand(2, 3, 64, 64)
    model = timm.create_model("resnet18").eval()
    torch.jit.trace(model, images).save(tmp_path / "model.pt")
    tool(tmp_path / "model.pt", "--load", folder, "--save", tmp_path / "saved.safetensors")
    model.load_state_dict(safetensors.load_file(tmp_path / "saved.safetensors"))
    expected = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
    assert torch.equal(model(images), expected(images))

    torch.jit.trace(model.train(), images, check_trace=False).save(tmp_path / "training.pt")
    message = tool(tmp_path / "training.pt", "--use", "evaluate", succeeds=False).stderr
    assert "'bn1' fixed in training mode" in message


def test_peft_adapters_in_both_directions(tmp_path: Path) -> None:
    folder = published(BERT)
    kind = transformers.AutoModelForSequenceClassification

    def adapted(base: Model) -> Model:
        config = peft.LoraConfig(
            r=4,
            lora_alpha=24,
            target_modules=["q_lin", "v_lin"],
            rank_pattern={"v_lin": 2},
            task_type="SEQ_CLS",
            init_lora_weights=False,
        )
        return peft.get_peft_model(base, config).eval()

    expected = adapted(kind.from_pretrained(folder))
    expected.save_pretrained(tmp_path / "theirs")
    trace = export(adapted(untrained(kind, folder)), tmp_path / "model.pt")
    config = tmp_path / "theirs" / "adapter_config.json"
    for description in (("--lora-alpha", "24"), ("--config", str(config))):
        saved = tmp_path / description[0]
        tool(
            *(trace, "--load", tmp_path / "theirs"),
            *("--save", saved, "--prefix", "net.", "--adapter-only", *description),
        )
        ours = peft.PeftModel.from_pretrained(kind.from_pretrained(folder), saved).eval()
        assert torch.equal(output_of(ours), output_of(expected))


def test_a_base_model_loads_under_its_adapter_and_is_left_out_of_checkpoints(
    tmp_path: Path,
) -> None:
    folder = published(GPT2)
    kind = transformers.AutoModelForCausalLM
    config = peft.LoraConfig(target_modules=["c_attn"], fan_in_fan_out=True)
    trace = export(peft.get_peft_model(untrained(kind, folder), config), tmp_path / "model.pt")
    saved = tmp_path / "saved.safetensors"
    tool(trace, "--load", folder, "--checkpoints", tmp_path / "run", "--save", saved)
    name = "transformer.h.0.attn.c_attn"
    assert torch.equal(
        safetensors.load_file(saved)[f"net.base_model.model.{name}.base_layer.weight"],
        safetensors.load_file(folder / "model.safetensors")[f"{name}.weight"],
    )
    assert sum(file.stat().st_size for file in tmp_path.glob("run/*/*")) < 700_000


def small_models(work: Path) -> dict[str, Path]:
    nn = torch.nn
    torch.manual_seed(1)
    model = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Dropout(0.5), nn.Linear(4, 2))
    paths = {}
    for name in ("script", "evaluation", "dropout", "training"):
        state = {key: value.clone() for key, value in model.state_dict().items()}
        model.train(name != "evaluation")
        model[1].train(name == "training")
        exported = (
            torch.jit.script(model)
            if name == "script"
            else torch.jit.trace(model, torch.rand(4, 3), check_trace=False)
        )
        # Tracing in training mode has moved the running statistics.
        model.load_state_dict(state)
        paths[name] = work / f"{name}.pt"
        exported.save(paths[name])
    return paths


def test_each_use_gives_the_scripts_number_on_its_trace_and_refuses_the_others(
    tmp_path: Path,
) -> None:
    models = small_models(tmp_path)
    script = models.pop("script")
    right = {"evaluate": "evaluation", "mc_dropout": "dropout", "synchronize": "training"}
    for use, fitting in right.items():
        expected = float(tool(script, "--use", use).stdout)
        for name, path in models.items():
            outcome = tool(path, "--use", use, succeeds=name == fitting)
            if name == fitting:
                assert float(outcome.stdout) == pytest.approx(expected, rel=1e-5)
            else:
                assert "torch.jit.trace" in outcome.stderr


def test_a_resumed_script_goes_on_bit_for_bit(tmp_path: Path) -> None:
    models = small_models(tmp_path)
    for name in ("script", "training"):
        for run, steps in (("whole", 12), ("interrupted", 6), ("interrupted", 12)):
            folder = tmp_path / name / run
            tool(models[name], "--checkpoints", folder, "--steps", steps, "--save", folder)
        whole, resumed = (tmp_path / name / run for run in ("whole", "interrupted"))
        file = "model.safetensors"
        assert (whole / file).read_bytes() == (resumed / file).read_bytes()
