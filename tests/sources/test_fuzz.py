"""The fuzz targets on their seeds, and on every input that once made one fail."""

import pytest
from fuzz import FINDINGS, TARGETS


@pytest.mark.filterwarnings("ignore::easydub_store.StoreWarning")
@pytest.mark.parametrize("name", TARGETS)
def test_seeds_and_findings_end_in_an_answer_or_a_clear_error(tmp_path, name):
    target = TARGETS[name](tmp_path)
    target.run(target.seeds[0])  # which is valid, so that the fuzzer starts from deep inside
    for data in [*target.seeds, *(file.read_bytes() for file in FINDINGS.glob(f"{name}-*"))]:
        target(data)
