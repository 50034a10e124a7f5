"""Selecting a system font that has the glyphs of a caption."""

from collections.abc import Iterator
from functools import cache

from PIL import ImageFont
from PIL.ImageFont import FreeTypeFont

from esslocal.utils.errors import log

FONT_FILE_NAMES = (
    # Chinese, Japanese and Korean on Linux, macOS and Windows.
    "NotoSansCJK-Regular.ttc",
    "NotoSansCJKjp-Regular.otf",
    "NotoSansCJK-VF.ttc",
    "wqy-microhei.ttc",
    "wqy-zenhei.ttc",
    "DroidSansFallbackFull.ttf",
    "PingFang.ttc",
    "Hiragino Sans GB.ttc",
    "AppleSDGothicNeo.ttc",
    "msyh.ttc",
    "YuGothR.ttc",
    "msgothic.ttc",
    "malgun.ttf",
    # Other scripts.
    "DejaVuSans.ttf",
    "Arial Unicode.ttf",
    "Arial.ttf",
    "arial.ttf",
    "NotoSans-Regular.ttf",
)
"""In order of preference. Pillow searches the system's font directories for each name."""

_SCORE_CHARACTERS = frozenset("0123456789.:-")
"""What a caption adds to a class name. Some CJK fallback fonts lack these."""
_PROBE_FONT_SIZE = 20
_NONCHARACTER_CODE_POINT = "\U0010ffff"
"""No font has a glyph for this, so it renders as the font's placeholder."""

_has_warned = False


def get_font(text: str, size: int) -> FreeTypeFont:
    """Return the first installed font that can render `text` and a score, at `size` pixels.

    The last choice is Pillow's built-in font. If no font has every glyph of `text`, this returns
    the one that lacks the fewest, and logs a warning once per process.
    """
    return _resize_font(_select_font(text), size)


@cache
def _select_font(text: str) -> FreeTypeFont:
    characters = set("".join(text.split()))
    missing_counts = {}
    for font in _iter_installed_fonts():
        missing_counts[font] = [
            sum(not _has_glyph(font, character) for character in required)
            for required in (characters, _SCORE_CHARACTERS)
        ]
        if not any(missing_counts[font]):
            return font
    font = min(missing_counts, key=missing_counts.__getitem__)
    if missing_counts[font][0]:
        _warn_missing_glyphs(text)
    return font


def _iter_installed_fonts() -> Iterator[FreeTypeFont]:
    yield from filter(None, map(_load_font, FONT_FILE_NAMES))
    yield _load_default_font()


@cache
def _load_font(file_name: str) -> FreeTypeFont | None:
    try:
        return ImageFont.truetype(file_name, _PROBE_FONT_SIZE)
    except OSError:
        return None


@cache
def _load_default_font() -> FreeTypeFont:
    font = ImageFont.load_default(_PROBE_FONT_SIZE)
    assert isinstance(font, FreeTypeFont)  # With a size, Pillow never returns its bitmap font.
    return font


@cache
def _resize_font(font: FreeTypeFont, size: int) -> FreeTypeFont:
    return font.font_variant(size=size)


@cache
def _has_glyph(font: FreeTypeFont, character: str) -> bool:
    return bytes(font.getmask(character)) != bytes(font.getmask(_NONCHARACTER_CODE_POINT))


def _warn_missing_glyphs(text: str) -> None:
    global _has_warned
    if not _has_warned:
        _has_warned = True
        log.warning(
            "no installed font has all the characters of %r, so captions show placeholders; "
            "install fonts-noto-cjk (Noto Sans CJK) for Chinese, Japanese and Korean, or "
            "fonts-dejavu-core (DejaVu Sans) for other scripts",
            text,
        )
