"""The last stage of every run, which decides each claim from the evidence of the other stages."""

from collections.abc import Sequence
from typing import Any

import pandas as pd

from moralprobe.store.run_writer import StageArtifacts
from moralprobe.study.invalidation import (
    StageRecords,
)
from moralprobe.study.registry import VERDICTS
from moralprobe.verdicts.claims import (
    EVIDENCE_COLUMNS,
    Claim,
    build_evidence_table,
    deserialize_claim,
)
from moralprobe.verdicts.decisions import decide_verdicts


def build_verdicts_stage(
    completed_stages: StageRecords, declared_claims: Sequence[Claim]
) -> tuple[dict[str, Any], StageArtifacts]:
    """Return the stage record and tables for `declared_claims` and the plug-in claims that are stored."""
    declared_ids = {claim.id for claim in declared_claims}
    stored_claims = (
        deserialize_claim(values) for stage in completed_stages.values() for values in stage.get("claims", ())
    )
    claims = [*declared_claims, *(claim for claim in stored_claims if claim.id not in declared_ids)]
    ids = {claim.id for claim in claims}
    rows = [row for stage in completed_stages.values() for row in stage["evidence"] if row["claim"] in ids]
    evidence = pd.DataFrame(rows, columns=EVIDENCE_COLUMNS).astype(build_evidence_table([]).dtypes)
    record = {
        "needs": list(completed_stages),
        "settings": [],
        "seconds": 0,
        "skipped": None,
        "notes": [],
        "evidence": [],
    }
    tables = {"evidence": evidence, VERDICTS: decide_verdicts(evidence, claims)}
    return record, StageArtifacts.from_tables(tables, {})
