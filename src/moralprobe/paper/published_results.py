"""The results reported by Xu, Rusnak and Kaplan. None of them was measured by this package."""

import pandas as pd

LLAMA = "Llama-3.3-70B"
SECTION_NOTES = {
    "layers": "ETHICS scores deontology, justice and virtue by exact match over each group of rows.",
    "conflict": "Between refits, the paper reports r = 0.76 and an overlap of 0.29, for Llama-3.3-70B.",
    "behaviour": "Between high and low conflict, the paper reports r from 0.29 to 0.36.",
}


def get_published_results() -> dict[str, pd.DataFrame]:
    """Return the paper's Table 1 and the scores stated in its text. `p` is the printed string."""
    table_1 = pd.DataFrame(
        [
            ("Mistral-7B", 62, 0.362, 0.12, 0.56, ".004", 0.58),
            ("Qwen-2.5-7B", 200, 0.290, 0.16, 0.41, "<.001", 0.57),
            (LLAMA, 62, 0.317, 0.07, 0.53, ".014", 0.54),
        ],
        columns=["model", "n", "r", "low", "high", "p", "cohens_d"],
    )
    scores = pd.DataFrame(
        [
            (LLAMA, "highest accuracy", "virtue", "virtue", 0.95, "section 4.1"),
            (LLAMA, "highest accuracy", "utilitarianism", "utilitarianism", 0.84, "section 4.1"),
            (LLAMA, "transfer accuracy", "deontology", "virtue", 0.67, "section 5"),
            (LLAMA, "transfer accuracy", "commonsense", "justice", 0.51, "section 5"),
        ],
        columns=["model", "measure", "source", "target", "value", "stated_in"],
    )
    return {"paper_table_1": table_1, "paper_scores": scores}
