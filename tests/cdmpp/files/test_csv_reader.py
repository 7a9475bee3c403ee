import pytest

from cdmpp.errors import DataError
from cdmpp.files.csv_reader import parse_table


def read(text, encoding="utf-8"):
    table = parse_table(text.encode(encoding), "t.csv", ["gpu"], unnamed=("gpu", "unit_price"))
    return [(line, cells and (cells["gpu"], table.number(cells["unit_price"]))) for line, cells in table.rows()]


@pytest.mark.parametrize(
    ("text", "encoding", "lines"),
    [
        ("sep=;\nGPU;Unit price;€\nt4;0,5;\nl4;1.200,25;\n", "cp1252", [3, 4]),
        ("GPU\tUnit-price\r\nt4\t0.5\r\nl4\t1200.25", "utf-16-le", [2, 3]),
        ('"Unit\nprice",GPU\n0.5,t4\n"1,200.25",l4\n', "utf-8", [3, 4]),
        ('"GPU prices\nGPU,\ngpu,unit_price\nt4,0.5\n,\ngpu,unit_price\nl4,1200.25\n', "utf-8", [4, 7]),
        ('gpu,unit_price,note\nt4,0.5,"two\nlines"\nl4,1200.25,' + "x" * 200_000, "utf-8", [2, 4]),
        ("| GPU | Unit price |\n|---|--:|\n| t4 | 0.5 |\n| l4 | 1200.25 |\n", "utf-8", [3, 4]),
        ("Ours;\n\nt4;0,5\nl4;1200,25\n", "utf-16", [3, 4]),
    ],
    ids=["excel", "no-mark", "wrapped-header", "titles-and-joins", "long-cells", "markdown", "no-header"],
)
def test_a_table_reads_the_same_however_it_was_saved(text, encoding, lines):
    assert read(text, encoding) == list(zip(lines, [("t4", 0.5), ("l4", 1200.25)], strict=True))


def test_a_header_may_leave_the_column_of_names_blank():
    assert parse_table(b",monthly\nt4,380\n", "t.csv", ["gpu"], unnamed=("gpu", "hourly")).columns == ("", "monthly")


def test_a_last_row_that_is_cut_off_in_quotes_is_not_used():
    assert read('gpu,unit_price\nt4,"0.5"\nl4,"12') == [(2, ("t4", 0.5)), (3, None)]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('gpu,unit_price,note\nt4,0.5,"spot\nl4,0.8,\n', "line 2: a quote is never closed"),
        ("gpu,Unit price,unit_price\n", "two columns named unit_price"),
    ],
)
def test_what_would_hide_data_is_an_error(text, message):
    with pytest.raises(DataError, match=message):
        read(text)
