from esslocal.utils.text_tables import render_table

TABLE_HEADER = ["class", "AP"]
TABLE_ROWS = [["a_b|<i>&\n", 0.12345], ["猫", None]]


def test_text_is_aligned():
    assert render_table(TABLE_HEADER, TABLE_ROWS, "text").splitlines() == [
        "class         AP",
        "a_b|<i>&   0.123",
        "猫             -",
    ]


def test_special_characters_are_escaped_in_markdown():
    assert render_table(TABLE_HEADER, TABLE_ROWS, "markdown").splitlines()[1:3] == [
        "| -------------- | ----: |",
        r"| a\_b\|\<i\>\&  | 0.123 |",
    ]


def test_special_characters_are_escaped_in_latex():
    lines = render_table(TABLE_HEADER, [[r"[\input{x}_50%", 1]], "latex").splitlines()
    assert lines[0] == r"\begin{tabular}{lr}"
    assert lines[4] == r"{[}\textbackslash{}input\{x\}\_50\% &   1 \\"
