"""Vocabulary of the self-test grammar, in two topics. Each part of speech has 2 classes of 4 meanings."""

MEANING_COUNT = 4
SUFFIXES = ("", "after dark", "before dawn", "every day", "in winter")
"""Optional sentence endings. They are independent of the label, and give exactly two sentence lengths."""

WordTable = tuple[tuple[tuple[str, ...], ...], ...]
"""Indexed by class, meaning and synonym."""


def _parse_word_table(*classes: str) -> WordTable:
    return tuple(tuple(tuple(meaning.split("/")) for meaning in word_class.split()) for word_class in classes)


ADVERBS = _parse_word_table(
    "sadly/glumly angrily/crossly wearily/tiredly nervously/anxiously",
    "gladly/happily calmly/serenely eagerly/keenly boldly/bravely",
)
ADJECTIVES = (
    _parse_word_table(
        "small/little thin/slim tiny/minute short/squat",
        "big/large fat/stout huge/enormous tall/lofty",
    ),
    _parse_word_table(
        "slow/sluggish weak/feeble sleepy/drowsy ill/sick",
        "fast/quick strong/mighty alert/watchful fit/healthy",
    ),
)
NOUNS = (
    _parse_word_table(
        "dogs/hounds pigs/hogs horses/steeds rabbits/bunnies",
        "doctors/physicians pupils/students cooks/chefs lawyers/attorneys",
    ),
    _parse_word_table(
        "snakes/serpents cougars/pumas doves/pigeons donkeys/burros",
        "sailors/mariners writers/authors traders/merchants pilots/aviators",
    ),
)
VERBS = (
    _parse_word_table(
        "hurt/harm scare/frighten trick/deceive chase/pursue",
        "help/assist guard/protect feed/nourish soothe/comfort",
    ),
    _parse_word_table(
        "hit/strike bother/annoy leave/abandon trap/snare",
        "save/rescue greet/welcome heal/cure lead/guide",
    ),
)

TOPICS = tuple(
    (adjectives, nouns, verbs, adjectives, nouns, ADVERBS)
    for adjectives, nouns, verbs in zip(ADJECTIVES, NOUNS, VERBS, strict=True)
)
"""For each topic, the words that can fill each slot of a sentence."""


def get_slot_words(slot: int) -> list[tuple[str, int, int]]:
    """Return (word, class index, synonym index) for every word that can fill `slot`."""
    return [
        (word, word_class, synonym)
        for topic in TOPICS
        for word_class, meanings in enumerate(topic[slot])
        for synonyms in meanings
        for synonym, word in enumerate(synonyms)
    ]
