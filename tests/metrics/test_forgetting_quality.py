import numpy as np
import pytest

from easydub_store.metrics.forgetting_quality import epsilons


@pytest.mark.parametrize(("n_models", "n_oracles"), [(2, 3), (20, 20), (64, 200)])
def test_trying_only_the_distinct_attacks_finds_what_trying_all_does(n_models, n_oracles):
    rng = np.random.default_rng(n_models)
    spreads = 10 ** rng.uniform(-2.5, 1.5, 30) * 10 ** rng.uniform(-0.5, 0.5, (2, 1, 30))
    unlearned = np.float32(spreads[0] * (rng.standard_normal((n_models, 30)) + rng.uniform(-2, 2, 30)))
    oracle = np.float32(spreads[1] * rng.standard_normal((n_oracles, 30)))
    for side in (unlearned, oracle):
        side[:, ::3] = side[:, ::3].round()  # ties, and values on the ends of intervals
    np.testing.assert_array_equal(epsilons(unlearned, oracle), epsilons(unlearned, oracle, kernel="numpy"))
