"""`python -m mxtensor quantize`."""

import json
import re

import pytest
import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast

import mxtensor as mx
from mxtensor.tools.cli import placement
from mxtensor.tools.cli.main import main
from tests.support.language_models import assert_same_model, on_meta, small


@pytest.fixture
def source(tmp_path):
    words = Tokenizer(models.WordLevel({str(n): n for n in range(64)}, unk_token="0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(tmp_path / "model")
    small("llama").save_pretrained(tmp_path / "model")
    return tmp_path / "model"


def quantize(*arguments):
    main(["quantize", "--device=cpu", *map(str, arguments)])


def test_it_packs_saves_and_reports(source, tmp_path, capsys):
    tokens, out = torch.randint(64, (1, 50)), tmp_path / "[bold]"
    (tmp_path / "text").write_text(" ".join(map(str, tokens[0].tolist())), encoding="utf-8-sig")
    quantize(source, out, "--format=mxfp4", "--skip=*.o_proj", "--text", tmp_path / "text")
    printed, model = capsys.readouterr().out, AutoModelForCausalLM.from_pretrained(source)
    for label in "before", "after":
        shown = float(re.search(rf"{label} +[\d.]+ +([\d.]+)", printed)[1])
        assert shown == pytest.approx(model(tokens, labels=tokens).loss.exp().item(), abs=1e-3)
        mx.quantize_weights(model, "mxfp4", skip="*.o_proj")
    assert "6 packed layers" in printed
    assert "[bold]" in printed.replace("\n", "")
    assert_same_model(mx.load(on_meta(model), out), model)
    assert AutoTokenizer.from_pretrained(out)("7 9")["input_ids"] == [7, 9]
    with pytest.raises(SystemExit, match="already quantized"):
        quantize(out, tmp_path / "again")


def test_bad_input_is_one_line_and_writes_nothing(source, tmp_path):
    out, text = tmp_path / "out", tmp_path / "text"
    for content, message in (b"7", "too short"), ("7 9".encode("utf-16"), "not UTF-8"):
        text.write_bytes(content)
        with pytest.raises(SystemExit, match=message):
            quantize(source, out, "--text", text)
    with pytest.raises(SystemExit, match="MODEL's own folder"):
        quantize(source, source)
    (source / "model.safetensors").write_bytes((source / "model.safetensors").read_bytes()[:-9])
    with pytest.raises(SystemExit, match="can't load"):
        quantize(source, out)
    assert not out.exists()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_it_reads_json_files_with_a_bom(encoding, source, tmp_path):
    want = mx.quantize_weights(AutoModelForCausalLM.from_pretrained(source), "mxfp8")
    for path in source.glob("*.json"):
        path.write_text(path.read_text("utf-8"), encoding)
    quantize(source, tmp_path / "out", "--tokens=8")
    assert_same_model(mx.load(on_meta(want), tmp_path / "out"), want)
    assert AutoTokenizer.from_pretrained(tmp_path / "out")("7 9")["input_ids"] == [7, 9]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"hidden_size": "wide"}, "hidden_size"),
        ({"num_attention_heads": 0}, "by zero"),
        ({"hidden_act": "sillu"}, "'sillu' is unknown"),
        ({"dtype": "float17"}, "float17"),
        ({"model_type": "lama"}, "lama"),
        ({"intermediate_size": 128}, r"down_proj\.weight' in the shape \(64, 96\)"),
        ({"max_position_embeddings": -1}, "can't run"),
    ],
)
def test_a_bad_value_in_the_config_is_one_line(change, cause, source, tmp_path):
    config = source / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    with pytest.raises(SystemExit, match=cause) as raised:
        quantize(source, tmp_path / "out")
    assert "\n" not in str(raised.value)


def words(tokens):
    return " ".join(map(str, tokens.tolist()))


def test_it_calibrates_on_a_file_without_the_text_that_it_reports(source, tmp_path, capsys):
    tokens, text = torch.randint(64, (1324,)), tmp_path / "[red]text"
    text.write_text(words(tokens).replace(" 7 ", " 7\r\n"), encoding="utf-8-sig")
    options = ["--format=mxfp4", "--bits=5", "--text", text, "--tokens=1024"]
    quantize(source, tmp_path / "out", *options, "--calibrate", text)
    printed, model = capsys.readouterr().out, AutoModelForCausalLM.from_pretrained(source)
    assert "calibrating on 300 tokens" in printed
    exact = model(tokens[None, :1023]).logits[0].log_softmax(1)
    mx.quantize_weights(model, "mxfp4", calibration=tokens[None, 1024:], bits=5)
    assert_same_model(mx.load(on_meta(model), tmp_path / "out"), model)
    found = model(tokens[None, :1023]).logits[0].log_softmax(1)
    want = (exact.exp() * (exact - found)).sum(1).mean().item()
    shown = float(re.search(r"after +[\d.]+ +[\d.]+ +([\d.]+)", printed)[1])
    assert shown == pytest.approx(want, abs=6e-5)


def test_it_calibrates_on_the_models_own_text(source, tmp_path, monkeypatch):
    monkeypatch.setattr("mxtensor.serving.calibration.samples._ENOUGH_TOKENS", 1)
    quantize(source, tmp_path / "out", "--format=nvfp4", "--tokens=8", "--calibrate")
    want = mx.quantize_weights(
        AutoModelForCausalLM.from_pretrained(source), "nvfp4", calibration="generated"
    )
    assert_same_model(mx.load(on_meta(want), tmp_path / "out"), want)


def test_a_bad_calibration_is_one_line_and_writes_nothing(source, tmp_path):
    out, text = tmp_path / "out", tmp_path / "text"
    with pytest.raises(SystemExit, match="no file"):
        quantize(source, out, "--calibrate", text)
    for content, message in (b"", "calibrate on .* too short"), ("7".encode("utf-16"), "not UTF-8"):
        text.write_bytes(content)
        with pytest.raises(SystemExit, match=message):
            quantize(source, out, "--tokens=8", "--calibrate", text)
    text.write_text(words(torch.arange(64)))
    with pytest.raises(SystemExit, match="repeats the text"):
        quantize(source, out, "--text", text, "--calibrate", text)
    with pytest.raises(SystemExit, match="--bits needs --calibrate"):
        quantize(source, out, "--bits=5")
    with pytest.raises(SystemExit, match="impossible"):
        quantize(source, out, "--tokens=8", "--bits=3", "--calibrate")
    assert not out.exists()


def test_it_exports_float8_and_says_what_it_left(source, tmp_path, capsys):
    options = ["--format=float8_rowwise", "--activations=float8", "--engine=sglang", "--tokens=8"]
    quantize(source, tmp_path / "out", *options)
    assert "1 left in high precision: it is the output head" in capsys.readouterr().out
    want = AutoModelForCausalLM.from_pretrained(source)
    mx.quantize_weights(want, "float8_rowwise", "float8")
    assert_same_model(mx.load(on_meta(want), tmp_path / "out"), want)
    assert "qkv_proj" in (tmp_path / "out/config.json").read_text()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--engine=sglang", "choose from mxfp8 with mxfp8 activations"),
        ("--engine=vllm --skip=*.v_proj", "pack them alike"),
        ("--engine=vllm --format=nvfp4 --activations=nvfp4", "add --calibrate"),
        ("--engine=sglang --format=nvfp4 --calibrate --bits=6", "drop --bits"),
        ("--format=float8_rowwise --calibrate", "only MX formats"),
    ],
)
def test_it_refuses_before_the_slow_work(options, message, source, tmp_path, monkeypatch):
    monkeypatch.delattr("mxtensor.tools.perplexity.predictions")
    with pytest.raises(SystemExit, match=message):
        quantize(source, tmp_path / "out", "--tokens=8", *options.split())
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("calibrates", [False, True])
def test_a_model_that_does_not_fit_gives_the_same(
    calibrates, source, tmp_path, capsys, monkeypatch, device
):
    (text := tmp_path / "text").write_text(words(torch.randint(64, (1200,))))
    options = [f"--device={device}", "--format=nvfp4", "--tokens=64", "--text", text]
    options += ["--calibrate", text] if calibrates else []
    perplexities = []
    for fits in True, False:
        monkeypatch.setattr(placement, "fits", lambda *_, fits=fits: fits)
        quantize(source, tmp_path / str(fits), *options)
        printed = capsys.readouterr().out
        assert ("a block at a time" in printed) != fits
        figures = re.findall(r"(?:before|after) +[\d.]+ +([\d.]+)", printed)
        perplexities.append(list(map(float, figures)))
    assert len(perplexities[0]) == 2
    assert perplexities[1] == pytest.approx(perplexities[0], rel=1e-3)


@pytest.mark.gpu
def test_only_the_running_block_is_on_the_card():
    model, seen = mx.quantize_weights(small("llama"), "nvfp4"), []
    weight = lambda: model.model.layers[0].mlp.down_proj.weight  # noqa: E731
    model.lm_head.register_forward_pre_hook(lambda *_: seen.append(weight().device.type))
    with placement.block_by_block(model, torch.device("cuda")), torch.no_grad():
        assert model(torch.arange(8, device="cuda")[None]).logits.is_cuda
    assert seen == ["cpu"]
    assert {parameter.device.type for parameter in model.parameters()} == {"cpu"}
