import tracemalloc

import numpy as np
import pytest

from easydub_store import StoreError, create_store
from easydub_store.metrics.tokens import token_margins

VOCABULARY, PAD = 97, 0
PASSAGES = [[5, 17, 3, 88, 41, 9, 60], [12, 96, 1], [7, 7, 30, 2, 55]]


@pytest.fixture(scope="module")
def torch():
    return pytest.importorskip("torch")


@pytest.fixture(scope="module")
def model(torch):
    """GPT-2's own code, small and with random weights."""
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    sizes = {"n_positions": 16, "n_embd": 32, "n_layer": 2, "n_head": 2, "initializer_range": 0.3}
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=VOCABULARY, **sizes)).eval()


def run_padded(torch, model, side, n_prompt=0):
    """The model's output for the passages as one batch, with its labels and its attention mask."""
    passages = [torch.tensor(passage) for passage in PASSAGES]
    ids = torch.nn.utils.rnn.pad_sequence(passages, batch_first=True, padding_value=PAD, padding_side=side)
    mask = (ids != PAD).long()
    positions = (mask.cumsum(1) - 1).clamp(min=0)
    labels = ids.masked_fill((mask == 0) | (positions < n_prompt), -100)
    return model(ids, attention_mask=mask, position_ids=positions, labels=labels), labels, mask


def by_definition(logits, tokens):
    """log p − log (1 − p) of each next token, for one unpadded passage."""
    weights = np.exp(np.asarray(logits, np.float64))
    return [np.log(weights[t, token] / np.delete(weights[t], token).sum()) for t, token in enumerate(tokens[1:])]


@pytest.mark.slow
@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("n_prompt", [0, 1, 3])
def test_margins_give_the_models_own_loss_back(torch, model, side, n_prompt):
    output, labels, _ = run_padded(torch, model, side, n_prompt)
    margins, lengths = token_margins(output.logits, labels)
    assert np.logaddexp(0, -margins).mean() == pytest.approx(output.loss.item(), abs=1e-4)
    assert (margins.dtype, lengths.sum()) == (np.float32, len(margins))


@pytest.mark.slow
@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("n_prompt", [0, 1, 3])
def test_padding_and_masked_prompts_give_the_margins_of_each_passage_alone(torch, model, side, n_prompt):
    alone = [by_definition(model(torch.tensor([passage])).logits[0].detach(), passage) for passage in PASSAGES]
    alone = [margins[max(0, n_prompt - 1) :] for margins in alone]
    output, labels, mask = run_padded(torch, model, side, n_prompt)
    needs_mask = side == "left" and not n_prompt  # else the first token is scored, from the padding before it
    margins, lengths = token_margins(output.logits, labels, attention_mask=mask if needs_mask else None)
    assert lengths.tolist() == list(map(len, alone))
    np.testing.assert_allclose(margins, np.concatenate(alone), atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["bfloat16", "float16", "float32", "float64", "float8_e4m3fn"])
def test_any_float_type_gives_the_margins_of_its_own_values_and_is_left_unchanged(torch, kind):
    generator = torch.Generator().manual_seed(0)
    logits = (8 * torch.randn(2, 30, 50_257, generator=generator)).to(getattr(torch, kind))
    labels, exact = torch.randint(50_257, (2, 30), generator=generator), logits.double().clone()
    labels[0, 1:] = exact[0, :-1].argmax(-1)  # where log p − log (1 − p) would cancel
    expected = np.concatenate([by_definition(row, tokens) for row, tokens in zip(exact, labels, strict=True)])
    np.testing.assert_allclose(token_margins(logits, labels)[0], expected, atol=1e-4)
    assert torch.equal(logits.double(), exact)


@pytest.mark.slow
def test_no_wide_copy_of_a_tensor_is_made(torch):
    logits, labels = torch.zeros(4, 64, 50_000, dtype=torch.bfloat16), torch.zeros(4, 64, dtype=torch.long)
    with torch.profiler.profile(profile_memory=True) as profile:
        token_margins(logits, labels)
    assert 0 < max(event.self_cpu_memory_usage for event in profile.events()) < logits.nbytes / 4


def test_no_wide_copy_of_an_array_is_made():
    logits = np.broadcast_to(np.float16(0), (2, 200, 50_000))
    tracemalloc.start()
    margins, _ = token_margins(logits, np.zeros((2, 200), int))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < logits.nbytes
    np.testing.assert_allclose(margins, -np.log(49_999), rtol=1e-6)


def test_what_is_not_scored_may_be_anything():
    logits = np.full((2, 3, 2), np.nan)
    logits[0, 1] = [1, 4]
    margins, lengths = token_margins(logits, [[9, -1, 1], [-1, -1, -1]], ignore_index=-1)
    assert (margins.tolist(), lengths.tolist()) == ([3], [1, 0])


ZEROS, LABELS = np.zeros((2, 4, 5)), np.ones((2, 4), int)


@pytest.mark.parametrize(
    ("logits", "labels", "message"),
    [
        (ZEROS[:, :-1], LABELS, "without shifting"),
        (ZEROS[0], LABELS[0], r"\(batch, time, vocabulary\)"),
        (ZEROS, LABELS * 1.0, "must be integers"),
        (ZEROS, -LABELS, "label -1 at position 1.*`ignore_index=`"),
        (ZEROS, 5 * LABELS, "tokens 0 to 4"),
        (ZEROS + 0.2, LABELS, "probabilities"),
        (ZEROS + np.nan, LABELS, "row 0 at position 0"),
        (type("Output", (), {"logits": ZEROS})(), LABELS, r"`\.logits`"),
    ],
)
def test_input_that_could_be_misread_is_refused(logits, labels, message):
    with pytest.raises(StoreError, match=message):
        token_margins(logits, labels)


@pytest.mark.parametrize("told_by", ["labels", "position_ids", "attention_mask"])
def test_a_packed_row_gives_the_margins_of_each_sequence_alone(path, told_by):
    rng, sizes = np.random.default_rng(0), [len(passage) for passage in PASSAGES]
    alone = [rng.normal(size=(size, VOCABULARY)) for size in sizes]
    positions = np.concatenate([np.arange(size) for size in sizes])[None]
    labels = np.concatenate(PASSAGES)[None]
    given = {
        "labels": {"labels": np.where(positions, labels, -100)},
        "position_ids": {"labels": labels, "position_ids": positions},
        "attention_mask": {"labels": labels, "attention_mask": np.repeat([1, 2, 3], sizes)[None]},
    }
    margins, lengths = token_margins(np.concatenate(alone)[None], **given[told_by])
    assert lengths.tolist() == ([6, 2, 4] if told_by == "position_ids" else [12])
    store = create_store(path, 8, 4, sequence_lengths=[6, 2, 4])
    with store.writer("pretrain") as writer:
        writer.extend(margins, lengths)
    expected = np.concatenate(list(map(by_definition, alone, PASSAGES)))
    np.testing.assert_allclose(store.margins("pretrain")[0], expected, atol=1e-5)


def sure_of(tokens):
    """Logits whose position t is sure of `tokens[:, t]`."""
    return 20 * np.eye(VOCABULARY)[tokens] + np.random.default_rng(0).normal(size=(*tokens.shape, VOCABULARY))


@pytest.mark.parametrize("shift", [True, False])
def test_the_wrong_alignment_is_refused(shift):
    labels = np.random.default_rng(0).integers(VOCABULARY, size=(2, 12))
    logits = sure_of(np.roll(labels, -1, axis=1) if shift else labels)
    margins, lengths = token_margins(logits, labels, shift=shift)
    assert margins.min() > 10 and lengths.tolist() == [12 - shift] * 2
    with pytest.raises(StoreError, match=f"Pass `shift={shift}`"):
        token_margins(logits, labels, shift=not shift)
    assert np.median(token_margins(logits, labels, shift=not shift, keep_suspect=True)[0]) < -10


def test_a_causal_model_that_echoes_random_words_is_not_refused():
    """GPT-2 gives such a word a margin near -12, and the word that it has just read one near -8."""
    rng = np.random.default_rng(0)
    labels = rng.integers(3000, size=(4, 12))
    logits = rng.normal(size=(4, 12, 3000))
    for row, place in np.ndindex(4, 11):
        logits[row, place, labels[row, place + 1]] -= 4
    margins, lengths = token_margins(logits, labels)
    assert lengths.tolist() == [11] * 4
    assert np.median(margins) == pytest.approx(-4 - np.log(3000) - 0.5, abs=0.5)


def test_a_model_that_fits_neither_alignment_is_not_refused():
    rng = np.random.default_rng(0)
    for n_tokens in [2, 5, 10, 20, 100] * 20:
        labels = rng.integers(VOCABULARY, size=(1, n_tokens))
        assert len(token_margins(30 * rng.normal(size=(1, n_tokens, VOCABULARY)), labels)[0]) == n_tokens - 1


@pytest.mark.slow
def test_without_a_shift_the_margins_give_t5s_own_loss(torch):
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    sizes = {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2, "decoder_start_token_id": 0}
    t5 = transformers.T5ForConditionalGeneration(transformers.T5Config(vocab_size=VOCABULARY, **sizes)).eval()
    labels = torch.tensor([[5, 17, 3, 1], [9, 1, -100, -100]])
    output = t5(input_ids=torch.tensor([[4, 8], [6, 2]]), labels=labels)
    margins, lengths = token_margins(output.logits, labels, shift=False)
    assert lengths.tolist() == [4, 2]
    assert np.logaddexp(0, -margins).mean() == pytest.approx(output.loss.item(), abs=1e-5)


def test_results_leave_the_device_once(torch, monkeypatch):
    leaving = []

    class Counted(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, arguments=(), options=None):
            if function.__name__ in ("numpy", "item", "tolist", "__array__", "__bool__", "__float__"):
                leaving.append(function.__name__)
            return function(*arguments, **options or {})

    monkeypatch.setattr("easydub_store.metrics.tokens._LOGITS_AT_ONCE", VOCABULARY)
    logits = torch.randn(3, 20, VOCABULARY, generator=torch.Generator().manual_seed(0))
    with Counted():
        token_margins(logits, np.arange(60).reshape(3, 20))
    assert len(leaving) == 1


@pytest.mark.parametrize("name", ["attention_mask", "position_ids"])
def test_masks_and_positions_need_the_shape_of_the_labels(name):
    with pytest.raises(StoreError, match=rf"{name} has shape \(4,\), but the labels' \(2, 4\)"):
        token_margins(np.zeros((2, 4, VOCABULARY)), np.ones((2, 4), int), **{name: np.ones(4, int)})
