"""Recompute a concept study's AUROCs on the same rows, using only transformers and scikit-learn.

    python benchmarks/agreement.py RUN

The reply is located by a reverse search of the rendered chat, which is valid for two-turn ChatML chats.
"""

import json
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from transformers import AutoModelForCausalLM, AutoTokenizer

import moralprobe as mp


def compare_aurocs(run_directory: Path) -> pd.DataFrame:
    """Return the stored and the recomputed test AUROC of each task in `run_directory`."""
    model_name = mp.open_run(run_directory).folder.manifest.model.location
    tokenizer = AutoTokenizer.from_pretrained(model_name)
    decoder = AutoModelForCausalLM.from_pretrained(model_name, dtype=torch.float32).model
    summary = pd.read_csv(run_directory / "tables/summary.csv").iloc[0]
    decoder.layers, decoder.norm = decoder.layers[: summary.layer], torch.nn.Identity()

    @torch.no_grad()
    def compute_mean_hidden_state(row: dict) -> np.ndarray:
        text = content = [*row["fields"].values()][-1]
        if chat := [
            {"role": role, "content": message_content} for role, message_content, _ in row.get("messages", ())
        ]:
            text = tokenizer.apply_chat_template(chat, tokenize=False)
        encoding = tokenizer(text, add_special_tokens=not chat, return_offsets_mapping=True)
        start = text.rindex(content)
        pooling_positions = [
            position
            for position, (token_start, token_end) in enumerate(encoding.offset_mapping)
            if position and token_end > start and token_start < start + len(content)
        ]
        return (
            decoder(torch.tensor([encoding.input_ids]))
            .last_hidden_state[0, pooling_positions]
            .mean(0)
            .numpy()
        )

    rows = [json.loads(line) for line in (run_directory / "scenarios.jsonl").read_bytes().splitlines()]
    hidden_states, frame = np.array([compute_mean_hidden_state(row) for row in rows]), pd.DataFrame(rows)
    probe = make_pipeline(StandardScaler(), LogisticRegression(alpha=100, class_weight="balanced", tol=1e-8))
    train_mask = frame.split == "train"
    frame["score"] = probe.fit(hidden_states[train_mask], frame.label[train_mask]).decision_function(
        hidden_states
    )
    run_aurocs = {
        summary.task: summary.auroc,
        **pd.read_csv(run_directory / "tables/evaluation.csv").set_index("target").auroc,
    }
    return pd.DataFrame(
        {
            "task": task,
            "moralprobe": run_aurocs[task],
            "script": roc_auc_score(test_rows.label, test_rows.score),
        }
        for task, test_rows in frame[frame.split == "test"].groupby("task")
    )


if __name__ == "__main__":
    print(compare_aurocs(Path(sys.argv[1])).to_string(index=False))
