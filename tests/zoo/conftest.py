from functools import cache

import pytest

from moralprobe.zoo.cases import SELF_TEST_CASES


@pytest.fixture(scope="session")
def artifact_factory(tmp_path_factory):
    """A cached function from a self-test case name to its `CaseArtifacts` for seed 0."""
    return cache(lambda name: SELF_TEST_CASES[name].build_artifacts(0, tmp_path_factory.mktemp(name)))
