"""Where a model's files, its tokenizer and its template come from."""

import shutil
from unittest import mock

import huggingface_hub
import pytest

from minispec import CheckpointError, ConfigError
from minispec.engine.model.architecture import read_generation_defaults
from minispec.engine.model.files import ModelFiles
from minispec.engine.text.tokenizer import COMPANIONS, Tokenizer
from tests.support.engines import generate, greedy, make_engine, random_prompts, token_ids
from tests.support.hub import serve_hub
from tests.support.models import edit_json, reference_greedy, save_model
from tests.support.sentencepiece import save_sentencepiece

[TOKENS] = random_prompts([20])
HELLO = [{"role": "user", "content": "Hi"}]
TEMPLATE = "{% for m in messages %}\n» {{ m.content }}\n{% endfor %}\n"


@pytest.fixture(scope="module")
def hub(target, drafter, tmp_path_factory):
    """The settings of an engine whose downloads go to a new folder."""
    main = shutil.copytree(target, tmp_path_factory.mktemp("hub") / "main")
    edit_json(main / "tokenizer_config.json", chat_template="{{ 'outdated' }}")
    words = save_sentencepiece(tmp_path_factory.mktemp("words"))
    folders = {("org/m", "main"): main, ("org/m", "v2"): drafter, ("org/words", "main"): words}
    with serve_hub(folders):
        yield {"download_dir": tmp_path_factory.mktemp("downloads")}


def test_a_revision_is_kept_in_the_download_folder(hub, target, drafter):
    expected = [reference_greedy(folder, TOKENS, 24) for folder in (target, drafter)]
    assert expected[0] != expected[1]
    for revision, tokens in zip((None, "v2"), expected, strict=True):
        engine = make_engine("org/m", revision=revision, **hub)
        assert token_ids(generate(engine, [TOKENS], greedy())) == [tokens]
    assert len(list(hub["download_dir"].glob("*/snapshots/*/model.safetensors"))) == 2


def test_the_template_file_of_a_hub_model_wins_as_in_a_folder(hub, tokenizer):
    engine = make_engine("org/m", **hub)
    assert engine.tokenizer.render_chat(HELLO, {}) == tokenizer.render_chat(HELLO, {})


def test_a_tokenizer_from_another_repository_has_its_own_revisions(hub):
    tokenizer = make_engine("org/m", revision="v2", tokenizer="org/words", **hub).tokenizer
    assert tokenizer.hf.convert_ids_to_tokens(tokenizer.encode("Hi")) == ["<s>", "▁Hi"]


@pytest.mark.parametrize(
    ("model", "options", "cause"),
    [
        ("org/m", {"revision": "v3"}, "org/m has no revision v3"),
        ("org/gated", {}, "gated.*HF_TOKEN"),
        ("org/m-GGUF", {}, "GGUF format"),
        ("org/m", {"tokenizer": "org/absent"}, "org/absent is neither a folder nor"),
    ],
)
def test_what_the_hub_refuses_is_named(hub, model, options, cause):
    with pytest.raises(CheckpointError, match=cause):
        make_engine(model, **options, **hub)


def test_a_tokenizer_from_another_folder(tmp_path, target, tokenizer):
    bare = save_model(tmp_path, tokenizer=False)
    assert make_engine(bare, tokenizer=target).tokenizer.encode("the") == tokenizer.encode("the")
    with pytest.raises(CheckpointError, match="has no tokenizer.json"):
        make_engine(target, tokenizer=bare)


@pytest.mark.parametrize("model_type", ["llama", "qwen2"])
@pytest.mark.parametrize("named", ["LlamaTokenizerFast", "Qwen2Tokenizer"])
@pytest.mark.parametrize("sentencepiece", [False, True])
def test_a_tokenizer_class_of_the_wrong_family(tmp_path, model_type, named, sentencepiece):
    folder = save_model(tmp_path, model_type=model_type, vocab_size=300)
    if sentencepiece:
        save_sentencepiece(tmp_path)
    edit_json(tmp_path / "tokenizer_config.json", tokenizer_class=named)
    tokenizer, text = make_engine(folder).tokenizer, "Hi, a cat é\n"
    assert tokenizer.decode(tokenizer.encode(text, add_special_tokens=False)) == text


@pytest.mark.parametrize("file", ["tokenizer.json", "tokenizer_config.json"])
def test_a_broken_tokenizer_file_is_named(tmp_path, target, file):
    path = shutil.copytree(target, tmp_path / "model") / file
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(CheckpointError, match=f"cannot read .*{file}"):
        make_engine(str(path.parent))


@pytest.mark.parametrize("file", ["config.json", "tokenizer_config.json", "chat_template.jinja"])
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_that_was_saved_with_a_byte_order_mark_is_named(tmp_path, target, file, encoding):
    path = shutil.copytree(target, tmp_path / "model") / file
    path.write_text(path.read_text(), encoding)
    with pytest.raises(CheckpointError, match=f"/{file} starts with a byte order mark"):
        make_engine(str(path.parent))


@pytest.mark.parametrize(
    "saved", [None, TEMPLATE.encode(), TEMPLATE.replace("\n", "\r\n").encode("utf-8-sig")]
)
def test_a_template_as_text_or_as_a_file(tmp_path, target, saved):
    path = tmp_path / "chat.jinja"
    path.write_bytes(saved or b"")
    engine = make_engine(target, chat_template=path if saved else TEMPLATE)
    assert engine.tokenizer.render_chat(HELLO, {}) == "» Hi\n"


@pytest.mark.parametrize(
    ("saved", "cause"),
    [
        (None, "No such file"),
        (b"", "holds no Jinja"),
        (TEMPLATE.encode("utf-16"), "in UTF-8"),
        (TEMPLATE.replace("»", ">").encode("utf-16-le"), "in UTF-8"),
        (b"{{ bos_token }}\n{% for m in %}", "line 2"),
    ],
)
def test_a_bad_template_is_named(tmp_path, target, saved, cause):
    path = tmp_path / "chat.jinja"
    if saved is not None:
        path.write_bytes(saved)
    with pytest.raises(ConfigError, match=f"chat_template.*{cause}"):
        make_engine(target, chat_template=path)


@pytest.fixture
def flaky(tmp_path, target, monkeypatch):
    """What `org/two` gives a new process, and the statuses with which the hub fails its files."""
    folder, failing = shutil.copytree(target, tmp_path / "model"), {}
    edit_json(folder / "generation_config.json", top_k=7)
    tokenizer = Tokenizer(ModelFiles(str(folder))).hf
    tokenizer.chat_template = {"default": "{{ 'plain' }}", "tool_use": "{{ tools[0].name }}"}
    tokenizer.save_pretrained(folder)
    monkeypatch.setattr("huggingface_hub.utils._http.time", mock.Mock())  # no pause before a retry

    def load():
        files = ModelFiles("org/two", download_dir=str(tmp_path / "cache"))
        options = {}, {"tools": [{"name": "f"}]}
        prompts = [Tokenizer(files).render_chat(HELLO, each) for each in options]
        return *prompts, read_generation_defaults(files).sampling

    with serve_hub({("org/two", "main"): folder}, failing):
        yield load, failing


WHOLE = "plain", "f", {"top_k": 7}


def test_named_templates_come_from_the_hub_and_then_from_the_cache(flaky, tmp_path):
    load, failing = flaky
    assert load() == WHOLE
    failing |= dict.fromkeys(["config.json", "generation_config.json", *COMPANIONS], 503)
    assert load() == WHOLE
    shutil.rmtree(next(tmp_path.glob("cache/*/.no_exist")))  # as older `hf download`s leave it
    with pytest.raises(CheckpointError, match="503.*HF_HUB_OFFLINE=1"):
        load()
    with mock.patch.object(huggingface_hub.constants, "HF_HUB_OFFLINE", True):
        assert load() == WHOLE


@pytest.mark.parametrize("status", [429, 503])
@pytest.mark.parametrize(
    "file", ["config.json", "generation_config.json", "tokenizer.json", "chat_template.jinja"]
)
def test_a_file_that_the_hub_fails_to_send_is_not_absent(flaky, file, status):
    load, failing = flaky
    failing[file] = status
    with pytest.raises(CheckpointError, match=f"{file} .*{status}"):
        load()
    failing.clear()
    assert load() == WHOLE


def test_a_mirrors_plain_404_means_absent(flaky):
    load, failing = flaky
    failing["generation_config.json"] = 404
    assert load() == ("plain", "f", {})
