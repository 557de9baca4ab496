"""Separators and titles, found from the contents or given."""

import numpy as np
import pytest

import gpuflow as gf
from gpuflow.io.vectors import read_vector
from tests.io.graphs import edges, read_graph

RING = {(1, 2): 1, (2, 3): 1, (3, 1): 1}
NAMED = {"source": "boss", "target": "worker"}


@pytest.mark.parametrize(
    "content",
    [
        "Links,,\n,,\nu,v,w\n1,2,5\n2,3,5\n3,1,5\n",
        "Links, 2024\n# note\nby Ann\n\nu;v;w\n1;2;0,5\n2;3;0,5\n3;1;0,5\n",
        "Ends,,Values\nu,v,w\n1,2,5\n2,3,5\n3,1,5\n",
        "Exported,2024\nSOURCE,TARGET\n1,2\n2,3\n3,1\n",
        "\ufeffLinks\t\r\n\t\r\n1\t2\r\n2\t3\r\n3\t1\r\n",
        "Flights from A to B\n1 2\n2 3\n3 1\n",
        "My graph\n\n#u v w\n1 2 5\n2 3 5\n3 1 5\n",
        "Links | all, 2024\n\n1 2\n2 3\n3 1\n",
        "1|2\n2|3\n|\n3|1\n",
        "u,v,tags\n1,2,a;b\n2,3,a;c\n3,1,b;c\n",
        "w,target,source\n5,2,1\n5,3,2\n5,1,3\n",
        ",from,to\n0,1,2\n1,2,3\n2,3,1\n",
    ],
)
def test_forms_of_one_ring(save, content):
    assert edges(save(content), block_size=12) == RING


def test_title_above_strings(save):
    assert edges(save("Staff,\n,\nboss,worker\nann,bob\n"), **NAMED) == {("ann", "bob"): 1}
    assert edges(save("My staff\n\nfrom to\nann bob\n")) == {("ann", "bob"): 1}
    assert edges(save("Staff\nboss,worker,w\nann,bob,2\n"), weight=2) == {("ann", "bob"): 2}


@pytest.mark.parametrize(
    ("content", "advice", "options", "expected"),
    [
        ("Staff,\na,b\nb,c\n", "--skip-rows 1", {"skip_rows": 1}, ["a", "b", "c"]),
        ("Year 2024\n1 2\n2 3\n3 1\n", "--skip-rows 1", {"skip_rows": 1}, [1, 2, 3]),
        ("2024 report\na b\nb a\n", "--skip-rows 1", {"skip_rows": 1}, ["a", "b"]),
        ("My graph\nYear 2024\n1 2\n2 1\n", "--skip-rows 2", {"skip_rows": 2}, [1, 2]),
        ("root 1\n1 2\n2 1\n2 2\n", "--skip-rows 0", {"skip_rows": 0}, ["1", "2", "root"]),
        ("from,to\n-,-\n1,2\n2,3\n3,1\n", "--skip-rows 2", {"skip_rows": 2}, [1, 2, 3]),
        ("# x\n7,8\nfrom,to\n1,2\n", "--skip-rows 2", {"skip_rows": 2}, [1, 2]),
        ("to,go\nfrom,to\n", "--skip-rows 0", {"skip_rows": 0}, ["from", "go", "to"]),
        ("to from\n1\t2\n2\t1\n", "--separator", {"separator": "space"}, [1, 2]),
        ("1,2,a;b\n2,1,a;c\n", "--separator ,", {"separator": ","}, [1, 2]),
        ("1 2 {'a': 1, 'b': 2}\n", "--separator space", {"separator": " "}, [1, 2]),
        ("A b|C\nC|A b\n", "--separator '|'", {"separator": "|"}, ["A b", "C"]),
        ("1:2\n", "--separator", {"separator": ":"}, [1, 2]),
        ("w,v,u\n0.5,2,1\n", "--source", {"source": "u", "target": "v"}, [1, 2]),
    ],
)
def test_doubt_names_the_option_that_settles_it(save, refusal, content, advice, options, expected):
    message = refusal(read_graph, save(content))
    assert advice in message and f"{next(iter(options))}=" in message
    assert read_graph(save(content), **options)[1].tolist() == expected


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("7,\n1,2\n2,3\n", "line 1: the target is missing"),
        ("ann bob\nbob cy 3\ncy ann 4\n", "line 2 has 3 field(s) but line 1 has 2"),
        ('"u" "v"\n"1" 5 6\n"2" 6 7\n', "line 2 has 3 field(s) but line 1 has 2"),
        ("Links\n\nfrom,to\n1,2\n3,\n", "line 5: the target is missing"),
    ],
)
def test_data_is_not_dropped_as_a_title(save, refusal, content, message):
    assert message in refusal(read_graph, save(content), block_size=4)


def test_edge_without_its_optional_column_is_kept(save):
    assert ("ann", "bob") in edges(save("ann,bob,\nbob,cy,3\ncy,ann,4\n"), source=0, target=1)


def test_unusable_options(save, refusal):
    for options in ({"separator": "::"}, {"separator": ""}, {"skip_rows": -1}, {"skip_rows": "1"}):
        with pytest.raises(gf.InputError, match=f"{next(iter(options))}="):
            read_graph(save("1 2\n"), **options)
    assert "below the 5 line(s)" in refusal(read_graph, save("1 2\n"), skip_rows=5)
    assert "omit --separator" in refusal(read_graph, save("1 2\n", "a.mtx"), skip_rows=1)


@pytest.mark.parametrize(
    ("content", "options"),
    [
        ('Loads of 2024\n""\nb\n1.5\n0\n-2\n', {}),
        ('Loads of 2024\n""\n1.5\n0\n-2\n', {}),
        ("Loads, in kN\n\n1.5\n0\n-2\n", {}),
        ("Loads\n1.5, 0, -2\n", {}),
        ("2024\n1.5\n0\n-2\n", {"skip_rows": 1}),
        ("b\n1,5\n0,0\n-2,0\n", {"separator": ";"}),
        (",b\n0,1.5\n1,0\n2,-2\n", {"column": 1}),
        ("Loads\nnode,B\nx,1.5\ny,0\nz,-2\n", {"column": "b"}),
        ("%%MatrixMarket matrix coordinate real general\n3 2 2\n1 2 1.5\n3 2 -2\n", {"column": 1}),
    ],
)
def test_forms_of_one_vector(save, content, options):
    assert read_vector(save(content), **options).tolist() == [1.5, 0, -2]


def test_doubtful_vectors(save, refusal, tmp_path):
    message = refusal(read_vector, save("1,5\n2,5\n"))
    assert "--column" in message and "--separator ';'" in message
    assert "--skip-rows 1" in refusal(read_vector, save("2024-01-31\n1\n2\n"))
    np.save(tmp_path / "b.npy", np.eye(2))
    assert read_vector(tmp_path / "b.npy", column="1").tolist() == [0, 1]
    assert "from 0 to 1" in refusal(read_vector, tmp_path / "b.npy", column=2)
