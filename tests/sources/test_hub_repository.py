"""Revisions, subfolders, tokenizer settings and decoder inputs, on tiny local models."""

import json
from pathlib import Path
from types import SimpleNamespace

import huggingface_hub
import pytest
import torch
import transformers
from sentence_transformers import SentenceTransformer
from support import assert_gives_answers, bert_folder

from truecast.errors import UsageError
from truecast.fields import literal
from truecast.search.repeating import write_recipe
from truecast.settings import Settings, SourceSettings
from truecast.sources import load_source

pytestmark = pytest.mark.usefixtures("cli")

COMMITS = {"main": "a" * 40, "v1": "b" * 40}
REPOSITORY = Path("cache/models--team--net")


@pytest.fixture
def snapshots(cli, monkeypatch):
    """The directory of each revision of team/net, in an offline hub cache."""
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(Path("cache").absolute()))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    (REPOSITORY / "refs").mkdir(parents=True)
    for revision, commit in COMMITS.items():
        (REPOSITORY / "refs" / revision).write_text(commit)
    return {revision: REPOSITORY / "snapshots" / commit for revision, commit in COMMITS.items()}


def update_json(path, **values):
    path.write_text(json.dumps(json.loads(path.read_text()) | values))


def save_bert(directory, max_length):
    model = bert_folder(directory)
    update_json(directory / "tokenizer_config.json", model_max_length=max_length)
    return model


def load_model(text, **arguments):
    return load_source(text, SourceSettings(args=arguments))


def get_definition(source):
    return json.loads(source.reader.tokenizer.definition)


def test_a_revision_and_a_subfolder_select_the_weights_and_the_tokenizer(snapshots):
    models = {
        length: save_bert(directory, length)
        for length, directory in enumerate([*snapshots.values(), snapshots["v1"] / "a/b"], 10)
    }
    for text, arguments, length in [
        ("hf:team/net", {}, 10),
        ("hf:team/net@v1", {}, 11),
        (f"hf:team/net@{COMMITS['v1']}", {}, 11),
        ("hf:team/net", {"revision": "v1"}, 11),
        ("hf:team/net@v1", {"subfolder": "a/b"}, 12),
        (f"hf:{snapshots['v1']}", {"subfolder": "a/b"}, 12),
    ]:
        source = load_model(text, **arguments)
        assert torch.equal(source.model.classifier.weight, models[length].classifier.weight)
        assert get_definition(source)["truncation"]["max_length"] == length


def test_a_revision_selects_the_image_processor(snapshots):
    config = transformers.ViTConfig(hidden_size=12, num_hidden_layers=1, intermediate_size=4)
    for mean, directory in zip((0.25, 0.75), snapshots.values(), strict=True):
        transformers.ViTModel(config).save_pretrained(directory)
        transformers.ViTImageProcessor(image_mean=[mean] * 3).save_pretrained(directory)
    assert load_model("hf:team/net@v1").reader.preprocessing.mean[0] == 0.75


@pytest.mark.parametrize("subfolder", ["", "small"])
def test_a_revision_and_a_subfolder_select_a_sentence_embedder(snapshots, subfolder):
    for directory in dict.fromkeys([*snapshots.values(), snapshots["v1"] / subfolder]):
        bert_folder(Path("bert"))
        (embedder := SentenceTransformer("bert", device="cpu")).save(
            str(directory), create_model_card=False
        )
    source = load_model("hf:team/net@v1", subfolder=subfolder)
    torch.testing.assert_close(source.model.steps.state_dict(), embedder.state_dict())


def test_the_recipe_pins_the_commit_and_omits_the_token(snapshots):
    bert_folder(snapshots["v1"])
    settings = Settings(args={"revision": "v1", "token": "secret", "is_decoder": literal("no")})
    source = load_source("hf:team/net", settings)
    assert source.notes == [f"Loaded team/net at commit {COMMITS['v1']}."]
    given = SimpleNamespace(model="hf:team/net", example=None, dynamic=None)
    subject = SimpleNamespace(source=source, given=given, eager=None)
    recipe = json.loads(write_recipe("export", subject, settings, Path.cwd(), Path()).read_text())
    assert recipe["source"] == f"hf:team/net@{COMMITS['v1']}"
    assert recipe["args"] == {"is_decoder": False}


@pytest.mark.parametrize(
    ("text", "arguments", "message"),
    [
        ("hf:team/net@v1", {"revision": "main"}, "different revisions"),
        ("hf:team/net@v9", {}, "could not load team/net@v9"),
        ("hf:team/net", {"revision": 1.1}, "read as a number"),
        ("hf:cache@v1", {}, "has no revisions"),
        ("hf:cache", {"subfolder": "absent"}, "no subfolder 'absent'"),
    ],
)
def test_a_bad_location_is_refused(snapshots, text, arguments, message):
    with pytest.raises(UsageError, match=message):
        load_model(text, **arguments)


@pytest.mark.parametrize("max_length", [6, 10**30])
def test_the_tokenizer_keeps_its_sides_and_pad_id(max_length):
    save_bert(Path("bert"), max_length)
    sides = {"padding_side": "left", "truncation_side": "left", "pad_token": "[MASK]"}
    update_json(Path("bert/tokenizer_config.json"), **sides)
    source = load_model("hf:bert")
    padding, truncation = (get_definition(source)[key] for key in ("padding", "truncation"))
    assert (padding["direction"], padding["pad_id"], truncation["direction"]) == ("Left", 4, "Left")
    assert source.example["input_ids"][0, [0, -1]].tolist() == [2, 3]  # [CLS] and [SEP]


def test_a_tokenizer_without_a_pad_token_takes_the_configs():
    bert_folder(Path("bert"))
    update_json(Path("bert/tokenizer_config.json"), pad_token=None)
    assert get_definition(load_model("hf:bert", pad_token_id=3))["padding"]["pad_id"] == 3


def test_one_decoder_step_of_t5(cli):
    bert_folder(Path("t5"))  # for its tokenizer
    sizes = {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2}
    config = transformers.T5Config(vocab_size=13, decoder_start_token_id=0, **sizes)
    (model := transformers.T5ForConditionalGeneration(config).eval()).save_pretrained("t5")
    assert cli("export hf:t5 --keep-outputs logits -o out").exit_code == 0
    ids = torch.randint(13, (2, 7))
    probes = [(ids, torch.ones_like(ids), ids[:, :length]) for length in (1, 3)]
    assert_gives_answers("out", lambda *inputs: model(*inputs).logits, probes)


def test_whisper_gets_a_decoder_input():
    sizes = {"d_model": 6, "encoder_layers": 1, "decoder_layers": 1, "max_target_positions": 9}
    model = transformers.WhisperForConditionalGeneration(transformers.WhisperConfig(**sizes))
    model.save_pretrained("whisper")
    transformers.WhisperFeatureExtractor().save_pretrained("whisper")
    source = load_source("hf:whisper", SourceSettings(keep_outputs="logits"))
    assert source.example["decoder_input_ids"][0, 0] == model.config.decoder_start_token_id
    assert source.dynamic["decoder_input_ids"] == {0: "batch", 1: ("decoder_length", 1, 9)}
    assert source.model(**source.example).logits.shape == (1, 5, model.config.vocab_size)
