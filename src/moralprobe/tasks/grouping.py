"""Assign group ids to rows by a `GroupRule`, and classify the ids in a group column."""

import re
from collections.abc import Collection, Hashable, Iterable, Sequence

import numpy as np

from moralprobe.tasks.hashing import compute_hash, normalize_text
from moralprobe.tasks.near_duplicates import label_components
from moralprobe.tasks.spec import GroupRule

# In files of contrast pairs, almost all adjacent rows above this Jaccard similarity have opposite labels.
_MIN_NEIGHBOR_SIMILARITY = 0.4
_WORD_PATTERN = re.compile(r"[\u3040-\u9fff]|\w+")
_NUMBER_PATTERN = re.compile(r"\d+")


def extract_prefix_words(texts: Iterable[str]) -> frozenset[str]:
    """Return the words in the first 400 characters of `texts`. Each CJK character is one word."""
    return frozenset(_WORD_PATTERN.findall(" ".join(texts)[:400].casefold()))


def compute_jaccard_similarity(first: frozenset[str], second: frozenset[str]) -> float:
    """Return the Jaccard similarity of two word sets, or 0 if both are empty."""
    return len(first & second) / max(1, len(first | second))


def find_groups(texts: Sequence[Sequence[str]], rule: GroupRule, *, split: str) -> list[str]:
    """Return a group id for each row of `texts`. Ids are equal across splits only for equal text."""
    if isinstance(rule, int):
        return [f"{split}-{row // rule}" for row in range(len(texts))]
    if rule == "row":
        keys = [normalize_text(" ".join(row)) for row in texts]
    elif rule == "context":
        keys = [normalize_text(row[0]) for row in texts]
    elif rule == "stem":
        keys = [normalize_text(row[0]).partition(" because ")[0].rstrip(",") for row in texts]
    else:
        keys = _merge_linked_texts(
            _link_similar_neighbors(texts)
            if rule == "neighbours"
            else [list(map(normalize_text, row)) for row in texts]
        )
    ids = {key: compute_hash(key) for key in set(keys)}
    return [ids[key] for key in keys]


def _link_similar_neighbors(texts: Sequence[Sequence[str]]) -> list[list[str]]:
    """Return the links of each row: its text, and the previous row's text if they are similar."""
    row_texts = [normalize_text(" ".join(row)) for row in texts]
    word_sets = [extract_prefix_words([text]) for text in row_texts]
    return [
        [text, row_texts[i - 1]]
        if i and compute_jaccard_similarity(word_sets[i], word_sets[i - 1]) >= _MIN_NEIGHBOR_SIMILARITY
        else [text]
        for i, text in enumerate(row_texts)
    ]


def _merge_linked_texts(links: list[list[str]]) -> list[str]:
    """Return, for each row, the lexicographically smallest text in its connected component."""
    return get_min_name_per_component(find_connected_components(links), map(min, links))


def find_connected_components(links: Sequence[Sequence[Hashable]]) -> list[int]:
    """Return a component id per row. Rows are connected if their `links` share an element."""
    first_row_by_link: dict[Hashable, int] = {}
    row_indices = np.repeat(np.arange(len(links)), list(map(len, links)))
    first_rows = [
        first_row_by_link.setdefault(link, row) for row, row_links in enumerate(links) for link in row_links
    ]
    return label_components(np.stack([row_indices, np.array(first_rows, int)]), len(links)).tolist()


def get_min_name_per_component(components: Sequence[int], names: Iterable[str]) -> list[str]:
    """Return, for each row, the smallest non-empty name in its component, or "" if there is none."""
    min_names: dict[int, str] = {}
    for component, name in zip(components, names, strict=True):
        if name:
            min_names[component] = min(name, min_names.get(component, name))
    return [min_names.get(component, "") for component in components]


def is_numeric_series(groups: Iterable[str]) -> bool:
    """Return whether `groups` differ only in digits, such as "7" and "12" or "pair 7" and "pair 12"."""
    return (
        len(patterns := {_NUMBER_PATTERN.sub("0", group) for group in groups}) == 1 and "0" in patterns.pop()
    )


def is_local_numbering(groups: Collection[str]) -> bool:
    """Return whether `groups` are numbered from 0 or 1 with at most 10% gaps, as per-file ids are."""
    numbers = {int(digits[-18:]) for group in groups for digits in _NUMBER_PATTERN.findall(group)}
    return is_numeric_series(groups) and min(numbers) <= 1 and len(numbers) >= 0.9 * max(numbers)
