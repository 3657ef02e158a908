"""`add` and `score` of Hugging Face folders, against a plain loop."""

import json
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import numpy as np
import pytest

torch = pytest.importorskip("torch")
peft = pytest.importorskip("peft")
transformers = pytest.importorskip("transformers")

from huggingface_hub import snapshot_download
from isolation import allow_downloads
from needs import lacking
from safetensors.torch import load_file, save_file
from tiny_language import TRAIN, VAL, plain_margins, saved, tiny_model, tiny_tokenizer
from trap import Trap

from easydub_store import StoreError, StoreWarning, create_store, token_margins
from easydub_store.train import language

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:fan_in_fan_out")]


@pytest.fixture(scope="module")
def tokenizer():
    return tiny_tokenizer()


@pytest.fixture
def store(tokenizer, tmp_path):
    store = create_store(tmp_path / "s", texts=(TRAIN, VAL), tokenizer=tokenizer)
    store.add_forget_set(sequences=[1, 2])
    return store


def added(store, path, method="npo", **options):
    [view] = store.add(path, method, 1, device="cpu", **options)
    return np.asarray(view)


def with_lora(base):
    torch.manual_seed(1)
    return peft.get_peft_model(base, peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False)).eval()


def loaded(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder)


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.fixture
def distilgpt2(monkeypatch):
    """Its folder, fetched by a new process, since this one's Hub client is shut off from the Hub."""
    allow_downloads(monkeypatch)
    with ProcessPoolExecutor(1, get_context("spawn")) as process:
        files = ["*.json", "merges.txt", "model.safetensors"]
        fetched = process.submit(snapshot_download, "distilbert/distilgpt2", allow_patterns=files)
        return lacking(f"distilgpt2 cannot be downloaded: {e}") if (e := fetched.exception()) else fetched.result()


@pytest.mark.parametrize("has_adapter", [False, True])
def test_distilgpt2_matches_a_plain_loop_at_any_batch_size_and_padding(has_adapter, distilgpt2, tmp_path, monkeypatch):
    name, rows = distilgpt2, TRAIN[:3] + VAL
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, pad_token="<|endoftext|>", padding_side="left")
    model = with_lora(loaded(name)) if has_adapter else loaded(name)
    expected = plain_margins(model, tokenizer, rows)
    store = create_store(tmp_path / "s", texts=(TRAIN[:3], VAL), tokenizer=name)
    store.add_forget_set(sequences=[0])
    folder = saved(tmp_path / "adapter", model) if has_adapter else name
    for n_tokens in (1, 40, 1000):
        monkeypatch.setattr(language, "_MOST_TOKENS", n_tokens)
        np.testing.assert_allclose(added(store, folder, f"at {n_tokens}")[0], expected, atol=1e-4, rtol=0)

    texts = [row["prompt"] + row["text"] for row in rows]
    expected = plain_margins(model, tokenizer, [{"prompt": "", "text": text} for text in texts])
    for side in ("left", "right"):
        ids, mask = tokenizer(texts, padding=True, padding_side=side, return_tensors="pt").values()
        with torch.no_grad():
            logits = model(input_ids=ids, attention_mask=mask, position_ids=(mask.cumsum(1) - 1).clamp(0)).logits
        np.testing.assert_allclose(token_margins(logits, ids, attention_mask=mask)[0], expected, atol=1e-4, rtol=0)
    with pytest.raises(StoreError, match="Pass `shift=True`"):
        token_margins(logits, ids, attention_mask=mask, shift=False)


def test_a_folder_of_folders_is_an_ensemble_with_its_seeds_as_ids(store, tokenizer, tmp_path):
    for seed in (3, 10):
        saved(tmp_path / f"npo/seed_{seed}", tiny_model(seed), tokenizer)
    saved(tmp_path / "npo/seed_3/checkpoint-500", tiny_model(99))
    (tmp_path / "npo/seed_3/training_args.bin").write_bytes(b"\x80 a pickle")
    expected = [plain_margins(tiny_model(seed), tokenizer, TRAIN + VAL) for seed in (3, 10)]
    np.testing.assert_allclose(added(store, tmp_path / "npo"), expected, atol=1e-4)
    assert store.sql("SELECT model_id FROM models ORDER BY 1").fetchall() == [(3,), (10,)]
    np.testing.assert_allclose(added(store, tmp_path / "npo", "one", key="seed_10"), expected[1:], atol=1e-4)


@pytest.mark.parametrize("names", [("npo", "rmu"), ("checkpoint-100", "checkpoint-200"), ("lr_0.1", "lr_0.2")])
def test_folders_that_may_be_other_methods_are_refused_before_any_is_run(names, store, tmp_path, monkeypatch):
    for name in names:
        saved(tmp_path / "saves" / name, tiny_model())
    monkeypatch.setattr(language, "_load", None)
    with pytest.raises(StoreError, match="Choose with `key=`"):
        added(store, tmp_path / "saves")


def test_an_adapter_on_an_adapter_keeps_both(store, tokenizer, tmp_path):
    first = with_lora(loaded(saved(tmp_path / "base", tiny_model())))
    saved(tmp_path / "first", first)
    second = with_lora(first.merge_and_unload())
    edit(saved(tmp_path / "second", second) / "adapter_config.json", base_model_name_or_path=str(tmp_path / "first"))
    expected = plain_margins(second, tokenizer, TRAIN + VAL)
    np.testing.assert_allclose(added(store, tmp_path / "second")[0], expected, atol=1e-4)


def test_half_precision_weights_are_run_in_float32_and_a_full_device_halves_the_batch(
    store, tokenizer, tmp_path, monkeypatch
):
    batch_margins = language.LanguageEvaluator._batch_margins

    def with_little_memory(self, model, ids, lengths):
        if len(ids) > 2:
            raise torch.OutOfMemoryError
        return batch_margins(self, model, ids, lengths)

    monkeypatch.setattr(language.LanguageEvaluator, "_batch_margins", with_little_memory)
    expected = plain_margins(tiny_model().bfloat16().float(), tokenizer, TRAIN + VAL)
    np.testing.assert_allclose(added(store, saved(tmp_path / "m", tiny_model().bfloat16()))[0], expected, atol=1e-4)


def test_score_takes_a_folder_and_tells_memory_left(store, tokenizer, tmp_path, caplog):
    own = plain_margins(tiny_model(), tokenizer, TRAIN + VAL)
    noise = np.random.default_rng(0).normal(0, 0.01, (2, len(own)))
    store.add(own - 1 + noise[0], "oracle", 1)
    store.add(own + 3 + noise[1], "pretrain")
    with pytest.warns(StoreWarning, match="KLOM is left empty"):
        store.score(saved(tmp_path / "m", tiny_model()), 1)
    assert " is 0.25, where 1 is untouched" in caplog.text


def test_another_tokenizer_is_refused_but_an_added_pad_token_is_not(store, tmp_path):
    other, extended = tiny_tokenizer([row["text"] * 2 + row["prompt"].upper() for row in TRAIN + VAL]), tiny_tokenizer()
    extended.add_tokens(["Oslo, they"])
    for name, parts in {
        "other": (tiny_model(), other),
        "extended": (tiny_model(vocab_size=291), extended),
        "smaller": (tiny_model(vocab_size=280),),
        "larger": (tiny_model(vocab_size=2000),),
        "other end": (tiny_model(eos_token_id=2),),
    }.items():
        with pytest.raises(StoreError, match="has another tokenizer"):
            added(store, saved(tmp_path / name, *parts))
    with pytest.raises(StoreError, match="has another tokenizer"):
        added(store, saved(tmp_path / "adapter", with_lora(loaded(tmp_path / "other"))))
    assert len(added(store, saved(tmp_path / "m", tiny_model(vocab_size=291), tiny_tokenizer(pad_token="<pad>")))) == 1


def test_no_code_of_a_checkpoint_is_run(store, tokenizer, tmp_path):
    folder, mark = saved(tmp_path / "m", tiny_model(), tokenizer), tmp_path / "ran"
    (folder / "own.py").write_text(f"open({str(mark)!r}, 'w')")
    edit(folder / "config.json", auto_map={"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"})
    assert len(added(store, folder)) == 1
    edit(folder / "config.json", model_type="own")
    with pytest.raises(StoreError, match="code of its own"):
        added(store, folder)
    edit(folder / "config.json", model_type="gpt2")
    (folder / "model.safetensors").unlink()
    torch.save({"weights": Trap(mark)}, folder / "pytorch_model.bin")
    with pytest.raises(StoreError, match=r"Loading .* failed"):
        added(store, folder)
    assert not mark.exists()


@pytest.mark.parametrize("file", ["model.safetensors", "adapter_model.safetensors"])
def test_missing_weights_are_not_made_up(file, store, tmp_path):
    base = saved(tmp_path / "base", tiny_model())
    folder = base if file == "model.safetensors" else saved(tmp_path / "adapter", with_lora(loaded(base)))
    save_file({k: v.clone() for k, v in load_file(folder / file).items() if ".h.1." not in k}, folder / "part")
    (folder / "part").replace(folder / file)
    with pytest.raises(StoreError, match=r"lacks the weights|missing adapter keys"):
        added(store, folder)


def test_what_cannot_be_evaluated_says_why(store, tmp_path):
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
    bert = transformers.BertForMaskedLM(transformers.BertConfig(vocab_size=290, **sizes))
    short = saved(tmp_path / "short", tiny_model(n_positions=8))
    for path, message in {
        saved(tmp_path / "bert", bert): "not causal",
        saved(tmp_path / "t5", transformers.T5Config()): "not causal.*`shift=False`",
        short: "reads 8 tokens.*`max_length=8`",
        short / "model.safetensors": "whole folder",
    }.items():
        with pytest.raises(StoreError, match=message):
            added(store, path)
    with pytest.raises(StoreError, match="has no texts to run it on"):
        create_store(tmp_path / "bare", 5, 5, sequence_lengths=[5, 5]).add(short, "pretrain")
