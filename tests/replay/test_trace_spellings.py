"""Files as people save them give the same requests as clean ones."""

import gzip
import json

import pytest

from kvcore.replay import TraceError

CSV = (
    "Timestamp,Model,Request tokens,Response tokens,Total tokens,Log Type\n"
    "5,GPT-4,1200,20,1220,API log\n"
    "7.5,GPT-4,30,4,34,API log\n"
)
ROWS = [
    {"timestamp": 5000, "input_length": 1200, "output_length": 20, "hash_ids": [1, 2, 3]},
    {"timestamp": 7500, "input_length": 30, "output_length": 4, "hash_ids": [4]},
]
JSONL = "".join(json.dumps(row) + "\n" for row in ROWS)
EXPECTED = [(0, 1200, 20), (2.5, 30, 4)]

ANY_FORMAT = {
    "clean": lambda text: text,
    "utf-8 mark": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "big-endian utf-16": lambda text: ("\ufeff" + text).encode("utf-16-be"),
    "gzip": lambda text: gzip.compress(text.encode()),
    "gzipped utf-16": lambda text: gzip.compress(text.encode("utf-16")),
    "gzip members": lambda text: b"".join(map(gzip.compress, text.encode().splitlines(True))),
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "cr": lambda text: text.replace("\n", "\r"),
    "blank lines": lambda text: "\n" + text.replace("\n", "\n\n  \n"),
    "no last line end": str.rstrip,
    "title": lambda text: "Tokens by timestamp, May\n\n" + text,
    "title in brackets": lambda text: "[draft] requests\n" + text,
    "title in a code page": lambda text: ("Requêtes\n" + text).encode("cp1252"),
    "remarks": lambda text: "# exported\n" + text.replace("\n", "\n# checked\n"),
    "code fence": lambda text: f"```\n{text}```\n",
    "capitals": str.upper,
    "12.0": lambda text: text.replace("1200", "1200.0"),
    "exponent": lambda text: text.replace("1200", "1.2e3"),
    "spaced thousands": lambda text: text.replace("1200", '"1\u202f200"'),
    "quoted thousands": lambda text: text.replace("1200", '"1,200"'),
}

HEADER, FIRST, SECOND = CSV.splitlines(keepends=True)
ONE_FORMAT = {
    "semicolons and decimal commas": CSV.replace(",", ";").replace("7.5", "7,5"),
    "tabs": CSV.replace(",", "\t"),
    "bars": CSV.replace(",", "|"),
    "declared separator": "sep=;\n" + CSV.replace(",", ";"),
    "semicolons and a comma in a name": CSV.replace(",", ";").replace("Model", "Model, size"),
    "padding": CSV.replace(",", " , "),
    "quotes": "".join('"' + line.replace(",", '", "') + '"\n' for line in CSV.splitlines()),
    "line break in a cell": CSV.replace("GPT-4", '"GPT\n4"'),
    "header with underscores": HEADER.replace(" ", "_") + FIRST + SECOND,
    "reversed columns": "\n".join(",".join(line.split(",")[::-1]) for line in CSV.splitlines()),
    "extra column": CSV.replace("\n", ",remark\n"),
    "trailing separators": HEADER + FIRST.replace("\n", ",,\n") + SECOND + ",,,,,\n",
    "joined files out of order": HEADER + SECOND + "\ufeff" + HEADER + FIRST,
    "array": json.dumps(ROWS),
    "indented array": json.dumps(ROWS, indent=2),
    "indented objects": "\n".join(json.dumps(row, indent=2) for row in ROWS),
    "trailing commas": JSONL.replace("\n", ",\n"),
    "numbers as text": "\n".join(json.dumps({k: str(v) for k, v in row.items()}) for row in ROWS),
    "lists in cells": "timestamp,input_length,output_length,hash_ids\n"
    '5000,1200,20,"[1, 2.0, 3]"\n7500,30,4,[4]\n',
}


def summary(trace):
    return [(r.arrival, r.prompt_length, r.output_length) for r in trace.requests]


@pytest.mark.parametrize("text", [CSV, JSONL], ids=["csv", "jsonl"])
@pytest.mark.parametrize("change", ANY_FORMAT)
def test_way_of_saving(read, text, change):
    assert summary(read(ANY_FORMAT[change](text))) == EXPECTED


@pytest.mark.parametrize("layout", ONE_FORMAT)
def test_layout(read, layout):
    assert summary(read(ONE_FORMAT[layout])) == EXPECTED


@pytest.mark.parametrize(
    ("separator", "first", "second", "gap"),
    [
        (";", "999,5", "1.200", 200.5),
        (";", "1,200", "1.200,5", 1199.3),
        (";", "0.5", "1.200", 0.7),
        ("\t", "999.5", "1,200", 200.5),
        (",", "1", "1.200", 0.2),
    ],
)
def test_one_timestamp_settles_the_decimal_mark_of_all(read, separator, first, second, gap):
    rows = [
        ("Timestamp", "Request tokens", "Response tokens"),
        (first, "1", "1"),
        (second, "2", "1"),
    ]
    assert summary(read("\n".join(map(separator.join, rows)))) == [(0, 1, 1), (gap, 2, 1)]


def test_a_skipped_title_is_reported(read):
    assert read("May\n" + CSV).notes == ['skipped line 1 as a title: "May"']


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("2023-11-30 23:59:59", "2023-12-01 00:00:01.5"),
        ("2023-11-30T23:59:59Z", "2023-12-01T05:30:01.5+05:30"),
        ("2023-11-30 18:59:59 -0500", "2023-12-01 00:00:01,5 UTC"),
        ("2023/11/30 23:59:59", "2023/12/1 0:00:01.500"),
        ("30/11/2023 23:59:59", "01/12/2023 00:00:01.5"),
        ("11/30/2023 11:59:59 PM", "12/1/2023 12:00:01.5 AM"),
        ("01.02.2023 23:59:59", "02.02.2023 00:00:01.5"),
        ("30 Nov 2023 23:59:59", "01-DEC-2023 00:00:01.5"),
        ("Thursday, November 30th, 2023 23:59:59", "Fri, 1 Dec 2023 00:00:01.5 GMT"),
        ("Nov 30 2023 23:59:59 GMT+0000", "Dec 01 2023 01:00:01.5 GMT+0100"),
        # Either reading of the date gives the same arrivals.
        ("01/02/2023 10:00:00", "01/02/2023 10:00:02.5"),
        ("1701388799", "1701388801.5"),
        ("1701388799000", "1701388801500"),
    ],
)
def test_date_spelling(read, first, second):
    text = f'TIMESTAMP,ContextTokens,GeneratedTokens\n"{first}",1200,20\n"{second}",30,4\n'
    assert summary(read(text)) == EXPECTED


@pytest.mark.parametrize("time", ["2024-02", "Feb 2024 10:00", "Mon 2024", "Mon Feb 2024", "1_0"])
def test_what_is_only_like_a_time_is_refused(read, time):
    with pytest.raises(TraceError, match=f'line 2.*"{time}"'):
        read(f"TIMESTAMP,ContextTokens,GeneratedTokens\n{time},1200,20\n")


def test_a_title_may_end_in_a_brace_but_a_cut_row_is_no_title(read):
    row = '{"timestamp": 0, "tokens": [1, 2], "output_length": 1}\n'
    assert read("My trace {v2}\n" + row).notes == ['skipped line 1 as a title: "My trace {v2}"']
    with pytest.raises(TraceError, match="line 1"):
        read(row[4:] + row)
    with pytest.raises(TraceError, match="line 1: invalid JSON: unterminated string"):
        read(row[:8] + "\n" + row)
