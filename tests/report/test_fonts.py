import logging

import pytest

from esslocal.report import fonts
from esslocal.report.fonts import get_font


@pytest.fixture(autouse=True)
def fresh_font_selection(monkeypatch, caplog):
    monkeypatch.setattr(fonts, "_has_warned", False)
    monkeypatch.setattr(logging.getLogger("esslocal"), "handlers", [caplog.handler])
    monkeypatch.setattr(logging.getLogger("esslocal"), "propagate", False)
    fonts._select_font.cache_clear()
    yield
    fonts._select_font.cache_clear()


@pytest.mark.parametrize("characters", ["猫犬", "ねコ", "고양", "жд"])
def test_non_latin_characters_are_not_drawn_as_placeholders(characters, caplog):
    if not fonts._load_font("NotoSansCJK-Regular.ttc"):
        pytest.skip("needs the Noto Sans CJK font (fonts-noto-cjk)")
    first, second = (bytes(get_font(character, 20).getmask(character)) for character in characters)
    assert first != second
    assert not caplog.messages


def test_without_system_fonts_the_default_font_is_used_with_one_warning(monkeypatch, caplog):
    monkeypatch.setattr(fonts, "FONT_FILE_NAMES", ("not-installed.ttf",))
    font = get_font("cat 2", 31)
    assert font.size == 31
    assert not caplog.messages
    assert get_font("猫", 31) is get_font("犬", 31) is font
    (message,) = caplog.messages
    assert "猫" in message
    assert "fonts-noto-cjk" in message
