"""Fonts for figures: subset fonts for PDFs, and fallback fonts for glyphs that the bundled font lacks."""

import atexit
import re
import shutil
import string
import tempfile
import unicodedata
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path

from fontTools import subset
from matplotlib import font_manager
from matplotlib.text import Text

BUNDLED_FONT = "DejaVu Sans"
"""The font that matplotlib bundles. It covers Latin, Greek, Cyrillic, Hebrew and Arabic."""

_SCRIPT_PATTERN = re.compile(
    r"(.+?) (?:SMALL |CAPITAL )?(?:LETTER|SYLLABLE|SYLLABICS|CHARACTER|VOWEL|SIGN|DIGIT)\b"
)
_EAST_ASIAN_PREFIXES = (
    "CJK",
    "HIRAGANA",
    "KATAKANA",
    "HANGUL",
    "IDEOGRAPHIC",
    "FULLWIDTH",
    "HALFWIDTH",
    "BOPOMOFO",
)
_MAX_LISTED_CHARACTERS = 5
_SUBSET_CHARACTERS = frozenset(
    string.printable + "\N{MINUS SIGN}\N{EN DASH}\N{HORIZONTAL ELLIPSIS}\N{SUPERSCRIPT TWO}"
)


def use_subset_font(text: Text) -> None:
    """Switch `text` to a cached subset of its font, if all its characters are in `_SUBSET_CHARACTERS`.

    The PDF backend subsets each font for every file. For a full font, that is slower than the rendering.
    """
    if _SUBSET_CHARACTERS.issuperset(text.get_text()):
        font = text.get_fontproperties()
        # findfont uses its argument as a cache key, so pass a copy that `set_file` does not mutate.
        font.set_file(_create_subset_font(str(font_manager.findfont(font.copy()))))


@cache
def _create_subset_font(path: str) -> Path:
    directory = Path(tempfile.mkdtemp(prefix="moralprobe-font-"))
    atexit.register(shutil.rmtree, directory, ignore_errors=True)
    options = subset.Options(glyph_names=True, notdef_outline=True, name_IDs=["*"])
    options.drop_tables += ["FFTM", "MATH"]
    subsetter = subset.Subsetter(options)
    subsetter.populate(text="".join(_SUBSET_CHARACTERS))
    with subset.load_font(path, options) as font:
        subsetter.subset(font)
        font.save(subset_path := directory / Path(path).name)
    return subset_path


def find_fallback_fonts(characters: set[str]) -> tuple[list[str], set[str]]:
    """Return font families that greedily cover `characters`, and the characters that no font covers."""
    missing = characters - _get_supported_characters(font_manager.findfont(BUNDLED_FONT), characters)
    if not missing:
        return [], missing
    coverage = {
        family: _get_supported_characters(path, missing) for family, path in _find_installed_fonts().items()
    }
    families = []
    while remaining_coverage := {
        family: supported & missing for family, supported in coverage.items() if supported & missing
    }:
        families.append(max(remaining_coverage, key=lambda family: len(remaining_coverage[family])))
        missing -= remaining_coverage[families[-1]]
    return families, missing


def describe_missing_fonts(text: str) -> str:
    """Return a message that names the fonts to install in order to render `text`, or "" if none."""
    missing = sorted(find_fallback_fonts({character for character in text if not character.isspace()})[1])
    if not missing:
        return ""
    examples = " ".join(missing[:_MAX_LISTED_CHARACTERS]) + (
        " …" if len(missing) > _MAX_LISTED_CHARACTERS else ""
    )
    fonts = " and ".join(dict.fromkeys(map(_suggest_font, missing)))
    return f"To render {examples} in the PNG and the PDF, install {fonts} and regenerate the report."


def _suggest_font(character: str) -> str:
    name = unicodedata.name(character, "")
    if name.startswith(_EAST_ASIAN_PREFIXES) or "\u3000" <= character <= "\u30ff":
        return "Noto Sans CJK"
    if unicodedata.category(character) == "So":
        return "Noto Emoji" if unicodedata.east_asian_width(character) == "W" else "Noto Sans Symbols"
    script = _SCRIPT_PATTERN.match(name)
    return f"Noto Sans {script[1].title()}" if script else f"a font with U+{ord(character):04X}"


def _get_supported_characters(path: str, characters: set[str]) -> set[str]:
    """Return the `characters` that have a scalable glyph in the font at `path`. Color emoji are bitmaps."""
    with suppress(OSError, RuntimeError):
        font = font_manager.get_font(path)
        return {
            character for character in characters if font.scalable and font.get_char_index(ord(character))
        }
    return set()


@cache
def _find_installed_fonts() -> dict[str, str]:
    """Return the path of each font family's regular face, with sans-serif families first."""
    manager = font_manager.fontManager
    # matplotlib caches the system font list on disk, so it omits fonts that were installed later.
    for path in sorted(set(font_manager.findSystemFonts()) - {font.fname for font in manager.ttflist}):
        with suppress(OSError, RuntimeError, ValueError):
            manager.addfont(path)
    return dict(
        sorted(_iter_regular_faces(), key=lambda face: ("Sans" not in face[0], "Mono" in face[0], face[0]))
    )


def _iter_regular_faces() -> Iterator[tuple[str, str]]:
    for font in font_manager.fontManager.ttflist:
        # LastResort has a placeholder for every code point, and math fonts map letters to symbol glyphs.
        is_special = font.name.replace(" ", "").startswith(
            (".", "LastResort", "cm", "STIXNonUni", "STIXSize")
        )
        if not is_special and font.style == "normal" and font.weight in (400, "normal", "regular"):
            yield font.name, font.fname
