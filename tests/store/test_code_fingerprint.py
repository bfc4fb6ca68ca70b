import pytest

from moralprobe.store.code_fingerprint import compute_code_fingerprint
from moralprobe.study.stage import compute_analysis_fingerprint
from tests.paper_claims import REGISTRY


@pytest.mark.parametrize(
    ("module", "package"),
    [("moralprobe.renamed", "moralprobe"), ("moralprobe.errors", "moralprobe.renamed")],
)
def test_compute_code_fingerprint_raises_for_missing_module(module, package):
    with pytest.raises(ModuleNotFoundError, match=r"moralprobe\.renamed"):
        compute_code_fingerprint("moralprobe.array_types", module, within=package)


def test_compute_analysis_fingerprint_is_distinct_for_each_builtin_stage():
    fingerprints = {name: compute_analysis_fingerprint(analysis) for name, analysis in REGISTRY.items()}
    assert len(set(fingerprints.values())) == len(REGISTRY)
