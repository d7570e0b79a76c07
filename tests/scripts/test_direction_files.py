"""The examples' reader of directions takes tables as users save them, or says why it cannot."""

import pytest
import torch
from torch.testing import assert_close

from examples.direction_files import read_directions

EAST_AND_DOWN = torch.tensor([[1, 0, 0], [0, 0.75**0.5, -0.5]], dtype=torch.float64)
BOTH = "x,y,z,dec,inc\n512,204,9,90,0\n513,207,8,0,30\n"


@pytest.fixture
def read(tmp_path):
    def run(content, columns=None):
        path = tmp_path / "directions.csv"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_directions(path, columns)

    return run


@pytest.mark.parametrize(
    "content",
    [
        "declination,inclination\n90,0\n0,30\n",
        "core,dec,inc\n#1,90,0\n#2,360,30\n",
        ",declination,inclination\n0,90.0,0.0\n1,0.0,30.0\n",
        "\ufeffDec (deg),Inc (°)\r\n90,0\r\n0,30\r\n,\r\n",
        '"site","inc","dec"\n"a, b","0","90"\n"NA","30","0"',
        "dec;inc\n90,0;0\n0;30,000\n",
        "dec\tinc\tnote\n90\t0\t\n\n0\t30\tgood\n",
        "site,dec,inc\nCafé,-270,0\nb,0,30\n".encode("cp1252"),
        "# x, y, z\n99, 0, 0\n0, 86.6025404, -50\n",
        "x;y;z\n1,000;0;0\n0;0,866025404;-0,5\n",
    ],
)
def test_tables_as_users_save_them(read, content):
    assert_close(read(content), EAST_AND_DOWN)


def test_columns_can_be_named(read):
    assert_close(read(BOTH, ["declination", "inclination"]), EAST_AND_DOWN)
    assert_close(read("Plunge,Trend\n0,90\n30,0\n", ["trend", "plunge"]), EAST_AND_DOWN)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (BOTH, "has both.*--columns"),
        ("dec,inc,Dec\n1,2,3\n", "2 columns for declination"),
        ("dec (rad),inc (rad)\n1,1\n", "needs a header"),
        ("dec,inc\n10,20\n-999,-999\n", "row 2 .*'-999' for 'dec'.*-360 to 360"),
        ("dec,inc\n20,120\n", "row 1 .*'120' for 'inc'.*-90 to 90"),
        ("x,y,z\n1,0,0\n-999,-999,-999\n", "row 2 .*missing value"),
        ("x,y,z\n1,0,0\n0,,1\n", "row 2 .*'' for 'y'"),
        ("x,y,z\n1,0,0\n0,inf,1\n", "row 2 .*not a finite number"),
        ("x,y,z\n1,0,0\n0,0,0\n", "row 2 .*zero"),
        ('x,y,z\n"1,234",20.5,7\n', "decimals or thousands"),
        ("dec,inc\n10,20\n#11,21\n", "row 2 .*'#11'"),
        ("core,dec,inc,age\n10,20,30\n", "row 1 .*fewer cells"),
        ("dec,inc\n1,10,20\n", "line 2"),
        ("site,dec,inc\na,10,20\nb,12,22\nMean,11,21\n", "row 3 .*a mean"),
        ("dec,inc\n", "rows of data"),
        ("", "header"),
        ("dec,inc\n10,20\n".encode("utf-16"), "UTF-8"),
    ],
)
def test_an_unusable_table_is_explained(read, content, message):
    with pytest.raises(ValueError, match=message):
        read(content)
