"""Hub models with their own preprocessing. The Hugging Face ones are tiny, and in folders."""

import json
from pathlib import Path

import numpy as np
import pytest
import soundfile
import soxr
import timm
import torch
import torchvision
import transformers
from PIL import Image
from sentence_transformers import SentenceTransformer
from support import assert_gives_answers, bert_folder

from truecast.data.images import preprocess
from truecast.errors import UsageError
from truecast.settings import SourceSettings
from truecast.sources import load_source
from truecast.spec import InputSpec

RNG = np.random.default_rng(0)
SMALL = {
    "hidden_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "intermediate_size": 32,
}


def noise(height, width):
    return Image.fromarray(RNG.integers(0, 256, (height, width, 3), np.uint8))


def untrained(name, **flags):
    return load_source(name, SourceSettings(random_weights=True, **flags))


def assert_preprocesses_as(source, transform):
    for image in (noise(256, 341), noise(500, 333), noise(120, 120), noise(375, 500)):
        actual = preprocess(image, source.reader.preprocessing)[0]
        np.testing.assert_allclose(actual, transform(image), atol=1e-5)


@pytest.mark.parametrize("name", ["resnet18.a1_in1k", "test_vit", "convnext_atto.d2_in1k"])
def test_timms_preprocessing(name):
    source = untrained(f"timm:{name}")
    config = timm.data.resolve_model_data_config(source.model)
    assert_preprocesses_as(source, timm.data.create_transform(**config))


def test_timm_does_not_pass_off_a_new_head_as_trained():
    with pytest.raises(UsageError, match="no trained head of 7 classes"):
        load_source("timm:resnet18.a1_in1k", SourceSettings(args={"num_classes": 7}))


def test_torchvisions_preprocessing_and_classes():
    source = untrained("torchvision:mobilenet_v2")
    assert_preprocesses_as(source, torchvision.models.MobileNet_V2_Weights.DEFAULT.transforms())
    assert source.kind == "logits" and source.reader.classes[1].startswith("n01443537 goldfish")
    assert not untrained("torchvision:mobilenet_v2", args={"num_classes": 3}).reader.classes


def test_a_text_classifier_with_its_tokenizer_and_labels(cli):
    model = bert_folder(Path("bert"))
    words = RNG.choice(list("abcdefgh"), (80, 9))
    lines = [
        f"{' '.join(row[: 4 + k % 6])};{('Good', 'bad')[k % 2]}" for k, row in enumerate(words)
    ]
    Path("reviews.csv").write_text("\n".join(["Text;Label", *lines]))
    result = cli("export hf:bert --precision fp32,int8-dynamic --data reviews.csv -o out --json")
    manifest = json.loads(result.stdout)
    assert manifest["classes"] == ["bad", "good"] and manifest["outputs"][0]["kind"] == "logits"
    assert manifest["probing"]["sizes"]["length"][-1] == 24
    assert manifest["artifacts"][1]["accuracy"]["samples"] > 40
    ids, mask = (
        torch.randint(5, 12, (3, 7)),
        (torch.arange(7) < torch.tensor([[7], [3], [5]])).long(),
    )
    assert_gives_answers("out", model, [(ids, mask, 0 * ids)])
    assert cli("export hf:bert --input input_ids:2x9 -o out").exit_code == 0
    assert not Path("out/model.int8-dynamic.onnx").exists()


@pytest.mark.parametrize(
    ("processor", "is_plain"),
    [
        (lambda: transformers.ViTImageProcessor(size={"height": 64, "width": 64}), True),
        (lambda: transformers.ConvNextImageProcessor(size={"shortest_edge": 64}), True),
        (lambda: transformers.BitImageProcessor(size={"shortest_edge": 96}, crop_size=64), True),
        (lambda: transformers.MobileViTImageProcessor(size=96, crop_size=64), False),
    ],
)
def test_an_image_model_reads_as_its_processor_does(tmp_path, processor, is_plain):
    transformers.ViTModel(transformers.ViTConfig(image_size=64, **SMALL)).save_pretrained(tmp_path)
    (processor := processor()).save_pretrained(tmp_path)
    source = load_source(f"hf:{tmp_path}", SourceSettings())
    assert (source.reader.preprocessing is not None) == is_plain
    image = noise(9, 12).resize((400, 300), Image.Resampling.BICUBIC)
    actual = source.reader.image(image, InputSpec(name="x", dtype="float32", shape=(1, 3, 64, 64)))
    expected = processor(image, return_tensors="np")["pixel_values"]
    assert np.abs(actual - expected).mean() < 0.01
    assert source.kinds["last_hidden_state"] == "embedding"


def test_a_sound_encoder(cli):
    sizes = {"conv_dim": (8, 8), "conv_stride": (20, 20), "conv_kernel": (20, 20)}
    config = transformers.Wav2Vec2Config(num_conv_pos_embeddings=4, **sizes, **SMALL)
    model = transformers.Wav2Vec2ForCTC(config).eval()
    model.save_pretrained("ctc")
    transformers.Wav2Vec2FeatureExtractor().save_pretrained("ctc")
    assert cli("export hf:ctc -o out").exit_code == 0
    assert_gives_answers("out", model, [(torch.randn(2, 9001),)])
    soundfile.write("a.flac", RNG.uniform(-1, 1, (44100, 2)), 44100)
    assert cli("run out a.flac -o y.npy").exit_code == 0
    sound = torch.tensor(soxr.resample(soundfile.read("a.flac")[0].mean(1), 44100, 16000)).float()
    expected = model(((sound - sound.mean()) / sound.std(correction=0))[None]).logits
    np.testing.assert_allclose(np.load("y.npy"), expected.detach(), atol=1e-3)


def test_a_bundle_keeps_a_processor_that_is_not_plain(cli):
    (model := transformers.ViTModel(transformers.ViTConfig(image_size=64, **SMALL))).eval()
    processor = transformers.MobileViTImageProcessor(size=96, crop_size=64)
    for each in (model, processor):
        each.save_pretrained("vit")
    (image := noise(90, 120)).save("a.png")
    assert cli("export hf:vit -o out").exit_code == cli("run out a.png -o y.npz").exit_code == 0
    expected = model(**processor(image, return_tensors="pt")).pooler_output.detach()
    np.testing.assert_allclose(np.load("y.npz")["pooler_output"], expected, atol=1e-4)


def test_text_is_calibrated_and_screened_with_padding_too(cli):
    body = bert_folder(Path("bert")).bert
    with torch.no_grad():  # so that ranges taken without padding do not hold it
        body.embeddings.word_embeddings.weight[0, 0] = 1e3
    body.save_pretrained("bert")
    words = RNG.choice(list("abcdefgh"), (160, 12))
    Path("a.txt").write_text("\n".join(" ".join(e[: 4 + k % 9]) for k, e in enumerate(words)))
    result = cli("export hf:bert --target openvino --precision int8 --data a.txt -o out --json")
    losses = json.loads(result.stdout)["artifacts"][0]["losses"]
    assert {each["batch_size"] for each in losses if each["stage"] == "choice"} == {1, 4}


def test_a_sentence_embedder_gives_its_librarys_vectors(cli):
    name, text = "sentence-transformers/all-MiniLM-L6-v2", "A cat sat on the mat. " * 60
    assert cli(f"export hf:{name} -o out").exit_code == 0
    assert cli(f"run out '{text}' -o y.npy --keep-outputs sentence_embedding").exit_code == 0
    expected = SentenceTransformer(name, device="cpu").encode([text])  # which cuts it short
    np.testing.assert_allclose(np.load("y.npy"), expected, atol=1e-4)


def test_generation_remote_code_and_missing_weights_are_refused(cli):
    transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=1, n_embd=12)).save_pretrained(
        "lm"
    )
    assert "generation loops are out of scope" in cli("export hf:lm").stderr
    Path("own").mkdir()
    Path("own/code.py").write_text("open('ran', 'w')")
    Path("own/config.json").write_text('{"model_type": "z", "auto_map": {"AutoConfig": "code.C"}}')
    assert "--trust-remote-code" in cli("export hf:own").stderr and not Path("ran").exists()
    bert_folder(Path("bert"))
    assert "lacks weights" in cli("export hf:bert --arg num_hidden_layers=2").stderr
