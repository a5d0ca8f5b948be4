import pytest

from phasejax.analysis import read_log

CLEAN = "episode,phase,return\n1,A,1.5\n2,A,-2\n3,B,1234.25\n"
EUROPEAN = CLEAN.replace(",", ";").replace(".", ",")


@pytest.fixture
def saved(tmp_path):
    def save(content, name="log.csv"):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return tmp_path / name

    return save


@pytest.mark.parametrize(
    ("content", "options"),
    [
        (CLEAN, {}),
        ("\ufeff" + CLEAN, {}),
        (CLEAN.replace("\n", "\r\n"), {}),
        (CLEAN.replace("\n", "\r"), {}),
        ("Run 7, final\n\n# return, in points\n" + CLEAN, {}),
        (CLEAN.replace("\n", "\n\n,,\n"), {}),
        (CLEAN.replace("\n", ",,\n"), {}),
        (CLEAN.upper().replace(",", " , "), {}),
        (CLEAN.replace("-", "\N{MINUS SIGN}"), {}),
        (CLEAN.replace("episode", "#"), {}),
        (
            CLEAN.replace("return", "My Score").replace("phase", "foe"),
            {"column": "my score", "phase_column": "foe"},
        ),
        (CLEAN.replace(",", "\t"), {"separator": "tab"}),
        (EUROPEAN, {"separator": ";"}),
        (CLEAN.replace(",", ";"), {"separator": ";", "decimal": "."}),
    ],
)
def test_as_people_save_it(saved, content, options):
    log = read_log(saved(content), **options)
    assert (log.returns.tolist(), log.phases.tolist()) == ([1.5, -2, 1234.25], ["A", "A", "B"])


@pytest.mark.parametrize(
    ("content", "options", "words"),
    [
        (EUROPEAN, {}, "separated by semicolons.*`separator`"),
        (CLEAN.replace(",", "\t"), {}, "separated by tabs"),
        ("return\n1,5\n2,5\n", {}, "row 2.*decimal commas"),
        ("1,5\n2,5\n", {}, "decimal commas"),
        (CLEAN.replace("1.5", "1,5"), {}, "row 2.*cells is 4, not 3"),
        (CLEAN.replace("1234.25", '"1,234"'), {}, "row 4.*'1,234'.*`decimal`"),
        (EUROPEAN.replace("1234,25", "1.234"), {"separator": ";"}, "row 4.*'1.234'.*`decimal`"),
        (CLEAN.encode("utf-16"), {}, "UTF-8"),
        ("Title\n" + CLEAN.replace("return", "score"), {}, "columns are 'episode', 'phase', 'score'"),
        (CLEAN, {"phase_column": "foe"}, "no column 'foe'.*'episode', 'phase', 'return'"),
        (CLEAN.replace("episode", "reward"), {}, "more than one column of returns"),
        ("\n" + CLEAN.replace("-2", ""), {}, "row 4: 'return' is empty"),
        (CLEAN.replace("B", ""), {}, "row 4: 'phase' is empty"),
        (CLEAN.replace("-2", "nan").replace("1.5", "1_5"), {}, "row 2.*'1_5'.*also row 3"),
        (CLEAN.replace("-2", "1e999"), {}, "row 3.*finite"),
        ('return\n1\n""\n2\n', {}, "row 3: 'return' is empty"),
        ("return\n1\n#N/A\n2\n", {}, "row 3.*#N/A"),
        (CLEAN + CLEAN, {}, "row 5"),
        (CLEAN + "Total,,1233.75\n", {}, "row 5.*summary"),
        (CLEAN + "4,B", {}, "row 5.*cells is 2, not 3"),
        ('return,note\n1,"open\n2,b\n', {}, "quotes"),
        ("return\n", {}, "no episodes"),
        ("\n\n", {}, "empty"),
    ],
)
def test_names_the_cause(saved, content, options, words):
    with pytest.raises(ValueError, match=words):
        read_log(saved(content), **options)


def test_a_bare_list_keeps_its_first_number(saved):
    log = read_log(saved("# saved by numpy\n1.5e+00\n-2\n"))
    assert (log.returns.tolist(), log.phases) == ([1.5, -2], None)


def test_monitor_files_merge_in_time(saved, tmp_path):
    header = '#{{"t_start": {}, "env_id": "CartPole-v1"}}\nr,l,t\r\n'
    first = saved(header.format(1700000000.5) + "1.0,9,1.0\r\n4.0,9,4.0\r\n", "0.monitor.csv")
    saved(header.format(1700000002.0) + "2.0,9,0.5\r\n3.0,9,1.5\r\n", "1.monitor.csv")
    assert read_log(first).returns.tolist() == [1, 4]
    assert read_log(tmp_path).returns.tolist() == [1, 2, 3, 4]
    with pytest.raises(ValueError, match="t_start"):
        read_log(first, saved(CLEAN))


def test_an_oversized_file_is_refused_unread(saved):
    with (path := saved(CLEAN)).open("ab") as file:
        file.truncate(2**28 + 1)
    with pytest.raises(ValueError, match="in bytes must be at most"):
        read_log(path)
