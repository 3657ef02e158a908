"""A request that does not fit the store says why, and changes nothing."""

import numpy as np
import pytest

from easydub_store import StoreError, create_store, open_store

MARGINS = np.random.default_rng(0).normal(3, 2, size=(2, 30)).astype(np.float32)


def append_during_a_model(store):
    with pytest.warns(match="was not added"), store.writer("other", 1) as writer:
        writer.extend(MARGINS[0, :8])
        writer.append(MARGINS[1])


@pytest.mark.parametrize(
    ("ask", "message"),
    [
        (lambda store: store.add(MARGINS, "oracle", 1, params={"lr": 0.1}), "oracle models have no settings"),
        (lambda store: store.add(MARGINS, "other"), "other needs `forget_set=`: one of 1"),
        (lambda store: store.margins("mine", 1, epoch=3), "was added without epochs"),
        (lambda store: store.klom("mine", models=["first"]), "must be one or more model ids"),
        (append_during_a_model, "Finish it with `extend`"),
    ],
)
def test_a_request_that_does_not_fit_is_explained(path, ask, message):
    store = create_store(path, 20, 10)
    store.add(MARGINS, "mine", store.add_forget_set([4, 3, 9]))
    with pytest.raises(StoreError, match=message):
        ask(store)
    assert open_store(path).version == 3


def test_a_new_store_says_what_it_lacks(path):
    with pytest.raises(StoreError, match="needs both `n_train=` and `n_val=`"):
        create_store(path, 20)
    with pytest.raises(StoreError, match="has no models yet"):
        create_store(path, 20, 10).remove("mine")
