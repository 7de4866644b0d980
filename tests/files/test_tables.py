"""Tables as spreadsheets, logs and chats give them."""

import json
from datetime import datetime, timedelta, timezone

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from intarsia import IntarsiaError
from intarsia.files.settings import read_document
from intarsia.fleet.inputs.traces import read_trace
from intarsia.pipeline.profile import read_profile
from intarsia.training.records import Pair, read_records

PLAIN = "timestamp,input_tokens,output_tokens"
AZURE = "TIMESTAMP,ContextTokens,GeneratedTokens"
MOONCAKE = "timestamp,input_length,output_length"
BURST = "Timestamp,Request tokens,Response tokens"


def days(moment, origin=datetime(1899, 12, 30)):
    return (moment - origin) / timedelta(days=1)


def since_1970(moment):
    return (moment - datetime(1970, 1, 1)) // timedelta(seconds=1)


WRITERS = {
    "days since 1900": lambda moment: f"{days(moment):.10f}",
    "days since 1904": lambda moment: f"{days(moment, datetime(1904, 1, 1)):.10f}",
    "days with a decimal comma": lambda moment: f"{days(moment):.10f}".replace(".", ","),
    **{
        f"1970 + {zeros}": lambda moment, zeros=zeros: since_1970(moment) * 10**zeros
        for zeros in (0, 3, 6, 9)
    },
    "1970 with points": lambda moment: f"{since_1970(moment):,}".replace(",", "."),
    "changing offsets": lambda moment: (
        moment.replace(tzinfo=timezone(timedelta(0))).astimezone(
            timezone(timedelta(hours=moment.second % 5 - 2))
        )
    ).isoformat(),
    "a browser's offsets": lambda moment: (
        f"{moment + timedelta(hours=moment.second % 2):%a %b %d %Y %X} GMT+0{moment.second % 2}00 (Dublin)"
    ),
} | {
    form: lambda moment, form=form: moment.strftime(form)
    for form in (
        *("%d %b %Y %X", "%B %d, %Y %I:%M:%S %p", "%d-%b-%y %X", "%d/%b/%Y:%X +0000", "%a, %d %b %Y %X GMT"),
        *("%c", "%Y/%m/%d %X", "%d.%m.%Y %X,000", "%Y-%m-%dT%X.%fZ", "%Y-%m-%d %X PST", "%Y%m%dT%H%M%SZ"),
        *("%Y%m%d%H%M%S", "%X", "%I:%M:%S %p"),
    )
}


def arrivals(folder, times, header=PLAIN):
    (path := folder / "trace.csv").write_text("\n".join([header, *(f'"{time}",100,10' for time in times)]))
    return read_trace(path).arrivals_s


@pytest.mark.parametrize("form", WRITERS)
@settings(max_examples=12)
@given(
    day=st.dates(datetime(2005, 1, 1).date(), datetime(2060, 1, 1).date()),
    second=st.sampled_from([2, 32_402, 43_190, 86_390]),
    gaps=st.lists(st.integers(1, 50), min_size=1, max_size=15),
    header=st.sampled_from([PLAIN, AZURE, MOONCAKE, BURST]),
)
def test_every_spelling_of_a_time_gives_the_same_trace(tmp_path, form, day, second, gaps, header):
    start, expected = datetime(day.year, day.month, day.day), np.cumsum([0, 7, *gaps])
    moments = [start + timedelta(seconds=second + int(offset)) for offset in expected]
    assert arrivals(tmp_path, map(WRITERS[form], moments), header) == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize(
    ("heading", "times", "seconds"),
    [
        ("timestamp", ["46095.37502", "46095.37512"], 8.64),
        ("Timestamps", ["46095.3750231481", "46095.3750347222"], 1),
        ("time_s", ["46095.25", "46095.75"], 0.5),
        ("Time (µs)", [0, 2_500_000], 2.5),
        ("timestamp_ms", [1_700_000_000, 1_700_000_500], 0.5),
        ("time_days", ["46095.500012", "46098.500012"], 3 * 86_400),
        ("timestamp", ["0", "2.5"], 2.5),
        ("timestamp", ["12/03/2026 23:59:59", "13/03/2026 00:00:01"], 2),
        ("timestamp", ["03/12/2026 11:59:59 PM", "03/13/2026 12:00:01 AM"], 2),
        ("timestamp", ["03/04/2026 09:00:01", "03/04/2026 09:00:04"], 3),
        ("timestamp", ["2026-03-04 23:59:59", "2026-03-05"], 1),
        ("timestamp", ["08:00:01", "21:00:02"], 46_801),
    ],
)
def test_the_heading_or_the_column_settles_the_unit(tmp_path, heading, times, seconds):
    header = PLAIN.replace("timestamp", heading)
    assert arrivals(tmp_path, times, header) == pytest.approx([0, seconds], abs=1e-3)


@pytest.mark.parametrize(
    ("header", "times", "cause"),
    [
        (PLAIN, ["46095.3750231481", "46098.1250347222"], "dates or seconds"),
        (PLAIN, [46095, 46095, 46096], "dates or seconds"),
        (PLAIN, ["46095.38", "46095.38", "46095.39"], "lost their seconds"),
        (AZURE, ["46095.3750", "46095.3751"], "lost their seconds"),
        (PLAIN, ["1.77348E+12", "1.77348E+12", "1.77349E+12"], "lost their seconds"),
        (PLAIN, ["2026-03-14", "2026-03-15"], "lost their seconds"),
        (PLAIN, ["0.3750231481", "0.3791"], "fractions of a day"),
        (PLAIN, [0, 250, 900, 1400], "seconds, milliseconds"),
        (MOONCAKE, ["0", "0.5", "1.75"], "seconds, milliseconds"),
        (PLAIN, ["13/03/2026 09:00:01", "03/14/2026 09:00:02"], "line 3: .* not a date"),
        (PLAIN, ["26/03/14 23:59:59", "26/03/15 00:00:01"], "about a year"),
        (PLAIN, ["Dec 31 23:59:59", "Jan 1 00:00:01"], "about a year"),
        (PLAIN, ["2026-03-08 01:59:59 EST", "2026-03-08 03:00:01 EDT"], "time zones differ"),
        (PLAIN, ["00:00:01", "23:59:59", "23:50:00"], "cross midnight"),
        (PLAIN, ["17:03", "17:04"], "format the column"),
        (PLAIN, ["2026-03-14 09:00:02", "Total"], "line 3: this row is a total"),
    ],
)
def test_times_that_could_be_read_two_ways_are_refused(tmp_path, header, times, cause):
    with pytest.raises(IntarsiaError, match=cause):
        arrivals(tmp_path, times, header)


@given(st.lists(st.text("0123456789:/-. ,+eTZMarPM", max_size=24), min_size=1, max_size=3))
def test_no_column_of_times_crashes_the_reader(tmp_path, times):
    try:
        assert np.isfinite(arrivals(tmp_path, times)).all()
    except IntarsiaError as error:
        assert "trace.csv" in str(error)


@pytest.mark.parametrize("wrapping", ["```csv\n{}\n```\n", "{}\n```", "Here it is:\n\n~~~\n{}\n~~~\n"])
def test_a_markdown_fence_is_no_part_of_the_data(tmp_path, wrapping):
    def saved(name, text):
        (path := tmp_path / name).write_text(wrapping.format(text))
        return path

    assert read_trace(saved("a.csv", f"{PLAIN}\n0,1,2\n3,4,5")).output_tokens.tolist() == [2, 5]
    code = "```python\nprint(1)\n```"
    assert [record.text for _, record in read_records(saved("b.csv", f'text\n"{code}"\n"```"'))] == [
        code,
        "```",
    ]


def test_json_and_yaml_may_be_fenced_too(tmp_path):
    rows = [{"timestamp": time, "input_tokens": 1, "output_tokens": 2} for time in (0, 3)]
    for text in ("\n".join(map(json.dumps, rows)), json.dumps(rows, indent=1)):
        (path := tmp_path / "a.jsonl").write_text(f"```json\n{text}\n```\n")
        assert read_trace(path).arrivals_s.tolist() == [0, 3]
    (path := tmp_path / "a.yaml").write_text("\n```yaml\nname: a\n```\n")
    assert read_document(path) == {"name": "a"}


def test_two_times_in_one_request_are_refused(tmp_path):
    (path := tmp_path / "a.jsonl").write_text('{"time": 1, "time_ms": 80, "input_len": 1, "output_len": 2}')
    with pytest.raises(IntarsiaError, match="two of time, time_ms"):
        read_trace(path)


def test_what_follows_a_fence_is_left_out_only_if_it_is_no_row(tmp_path):
    table = "```\n| prompt | completion |\n|---|:-:|\n|a|b|\n```\n"
    (path := tmp_path / "a.csv").write_text(f"{table}Enjoy!")
    assert [record for _, record in read_records(path)] == [Pair("a", "b")]
    for rest in ("|c|d|", "More:\n```\nc\n```"):
        path.write_text(table + rest)
        with pytest.raises(IntarsiaError, match="line 6 comes after the table's closing Markdown fence"):
            list(read_records(path))


def test_a_cell_may_repeat_its_columns_unit_and_no_other(tmp_path):
    header = "layer,f_ms,input_grad_ms,weight_grad_ms\n"
    (path := tmp_path / "a.csv").write_text(f"{header}a,1.5 ms,\uff12\uff0e\uff15,3ms")
    assert read_profile(path)[0].ms == 7
    for row, cause in (("a,1.5 s,2,3", "not a number"), ("-,ms,ms,ms\na,1,2,3", "holds units")):
        path.write_text(header + row)
        with pytest.raises(IntarsiaError, match=cause):
            read_profile(path)
