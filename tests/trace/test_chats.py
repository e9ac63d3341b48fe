import json
import sys

import pytest

tokenizers = pytest.importorskip("tokenizers")

WORDS = [
    "?",
    "be",
    "brief",
    "who",
    "are",
    "you",
    "a",
    "model",
    "why",
    "because",
    "user",
    "assistant",
]


def chat(*turns):
    return {"messages": [{"role": role, "content": text} for role, text in turns]}


TWO_TURNS = chat(
    ("system", "be brief"),
    ("user", "who are you"),
    ("assistant", "a model"),
    ("user", "why"),
    ("assistant", "because"),
)


@pytest.fixture
def model(tmp_path):
    """A model's folder, with a tokenizer that makes one token of each word."""
    vocabulary = {word: number for number, word in enumerate(WORDS)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token="?"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer.enable_truncation(3)  # As some published files have; it must not cut our counts.
    (tmp_path / "model").mkdir()
    tokenizer.save(str(tmp_path / "model" / "tokenizer.json"))
    return tmp_path / "model"


def test_each_answer_is_a_request_whose_prompt_is_all_before_it(
    prepare, trace, write, model, tmp_path
):
    source = write([TWO_TURNS, chat(("user", "why"))])
    options = ["--tokenizer", model, "--output-block-size=2", "--think-time=7"]
    report, rows = prepare(source, "parquet", *options)
    assert [tuple(row.values()) for row in rows] == [
        (0, 5, 2, 0, [0, 1, 2]),
        (7 * 10**9, 8, 1, 0, [0, 1, 3, 4]),
    ]
    assert {"trace.arrivals_invented", "trace.chat_parts_unused"} <= report["found"].keys()
    manifest = json.loads((tmp_path / "out.parquet.manifest.json").read_text())
    assert manifest["invented_arrivals"] == {"rate_per_s": 1, "think_time_s": 7, "seed": 0}
    assert manifest["tokenizer"]["chat_template"] == "none"
    trace("verify", source, tmp_path / "out.parquet")


def test_verify_finds_the_tokenizer_from_another_folder(prepare, trace, write, model, monkeypatch):
    source = write([TWO_TURNS])
    monkeypatch.chdir(model)
    prepare(source, "frontier", "--tokenizer=tokenizer.json")
    monkeypatch.chdir(model.parent)
    trace("verify", source, "out.frontier")


def test_fastchats_sample(prepare, trace, samples, expected, model):
    name = "sharegpt_shape_fastchat.json.gz"
    facts = expected["files"][name]
    summary = trace("stats", samples / name, "--tokenizer", model / "tokenizer.json")["summary"]
    assert (summary["format"], summary["rate_per_s"]) == ("sharegpt", None)
    assert summary["requests"] == facts["messages_by_role"]["gpt"]
    assert summary["sessions"] == facts["conversations"]
    _, rows = prepare(samples / name, "vidur", "--tokenizer", model, "--rate=2")
    assert len(rows) / float(rows[-1]["arrived_at"]) == pytest.approx(2, rel=0.15)


def test_chat_templates(trace, refused, write, model):
    def prompt_tokens(*options):
        summary = trace("stats", write([TWO_TURNS]), "--tokenizer", model, *options)["summary"]
        return summary["input_tokens"]

    template = (
        "{{ bos_token }} {% for m in messages %}{{ m.role }} {{ m.content }} {% endfor %}"
        "{% if add_generation_prompt %}assistant{% endif %}"
    )
    config = {"chat_template": template, "bos_token": {"content": "<s>"}}
    (model / "tokenizer_config.json").write_text(json.dumps(config))
    assert prompt_tokens("--chat-template=none") == 5 + 8
    assert prompt_tokens("--chat-template=chatml") == 5 + 8 + 3 + 5
    assert prompt_tokens() == 5 + 8 + 4 + 6
    strict = write("{{ raise_exception('no system role') }}", "strict.jinja")
    error = refused("stats", write([TWO_TURNS]), "--tokenizer", model, "--chat-template", strict)
    assert "line 1: messages is refused by the chat template: no system role" in error


def test_tools_and_parts(trace, write, model):
    parts = [{"type": "text", "text": "who are you"}, {"type": "image_url", "image_url": {}}]
    call = {"id": "1", "function": {"name": "f", "arguments": "{}"}}
    row = chat(("user", parts), ("assistant", None), ("tool", "why"), ("assistant", "because"))
    row["messages"][1]["tool_calls"] = [call]
    report = trace("stats", write([{**row, "tools": [{"type": "function"}]}]), "--tokenizer", model)
    # The tools are two words of JSON and the call four.
    assert (report["summary"]["input_tokens"], report["summary"]["output_tokens"]) == (5 + 10, 5)
    assert "without text: 1" in report["found"]["trace.chat_parts_unused"]["message"]


def test_bad_chats_and_tokenizers(trace, refused, write, model, monkeypatch):
    source = write([TWO_TURNS, chat(("user", 5))])
    assert "--tokenizer" in refused("stats", source)
    assert "line 2: messages has no text in message 1" in refused(
        "stats", source, "--tokenizer", model
    )
    assert (
        trace("stats", source, "--tokenizer", model, "--skip-bad-rows")["summary"]["bad_rows"] == 1
    )
    assert "not a tokenizer.json" in refused("stats", source, "--tokenizer", source)
    assert "no such file" in refused("stats", source, "--tokenizer", model / "gone.json")
    monkeypatch.setitem(sys.modules, "tokenizers", None)
    assert "pip install tokenizers" in refused("stats", source, "--tokenizer", model)


@pytest.mark.download
@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_a_published_template_gives_transformers_counts(prepare, write, name):
    from transformers import AutoTokenizer

    peer, messages = AutoTokenizer.from_pretrained(name), TWO_TURNS["messages"]
    prompts = [peer.apply_chat_template(messages[:n], add_generation_prompt=True) for n in (2, 4)]
    _, rows = prepare(write([TWO_TURNS]), "parquet", "--tokenizer", name)
    assert [row["input_tokens"] for row in rows] == [len(p["input_ids"]) for p in prompts]
