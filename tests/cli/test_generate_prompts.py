import gzip
import json

import pytest

import kvcore
from kvcore.cli.prompts import read_prompts


def read(tmp_path, data, name="prompts"):
    (tmp_path / name).write_bytes(data if isinstance(data, bytes) else data.encode())
    return [(prompt.line, prompt.content) for prompt in read_prompts(str(tmp_path / name))]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("row", ["%s", '{"prompt": "%s"}'])
def test_any_encoding_and_line_end_gives_the_same_prompts(tmp_path, encoding, newline, row):
    data = newline.join(["", row % "Café ", " ", row % "b"]).encode(encoding)
    assert read(tmp_path, data) == read(tmp_path, gzip.compress(data)) == [(2, "Café "), (4, "b")]


@pytest.mark.parametrize("line", ["{x} is a set", "[INST] Hi", "# Title", '"Hi"', "a\u2028b\x0cc"])
def test_text_that_only_looks_like_something_else_is_a_prompt(tmp_path, line):
    assert read(tmp_path, line) == [(1, line)]


@pytest.mark.parametrize(
    ("name", "lines"),
    [
        ("prompts", ["Hi", '{"prompt": "a"}', "Bye"]),
        ("prompts", ['{"name": "Ann"}', "Who is that?"]),
        ("prompts", ['{"name": "Ann"} is JSON for']),
        ("prompts.txt", ['{"prompt": "a"}', "Bye"]),
        ("prompts.txt", ['{"name": "Ann"}']),
        ("prompts", ["PAR1 is a receptor that", "Hi"]),
        ("prompts", ["BZh starts a file of"]),
        ("prompts", ["version https://git-lfs means"]),
    ],
)
def test_one_prompt_does_not_change_what_a_text_file_is(tmp_path, name, lines):
    assert read(tmp_path, "\n".join(lines), name) == list(enumerate(lines, 1))


def test_a_txt_file_of_rows_is_json(tmp_path):
    assert read(tmp_path, '{"prompt": "a"}\n{"prompt": "b"}', "a.txt") == [(1, "a"), (2, "b")]


@pytest.mark.parametrize(
    "text",
    [
        '[\n{\n "prompt": "a\\nb"\n}\n]',
        '# exported\n{"id": 3, "Prompt": "a\\nb", "messages": null},',
    ],
)
def test_json_as_other_tools_write_it(tmp_path, text):
    assert read(tmp_path, text) == [(2, "a\nb")]


def test_documents_and_a_prefix_come_before_the_prompt(tmp_path):
    rows = '{"Documents": ["b", "c"], "prompt": "d", "prefix": "a", "id": 1}\n'
    (tmp_path / "rows").write_text(rows + '{"prompt": "e", "documents": null, "prefix": null}')
    found = [(p.prefix, p.documents, p.content, p.unused) for p in read_prompts(f"{tmp_path}/rows")]
    assert found == [("a", ("b", "c"), "d", {"id": 1}), ("", (), "e", {})]


@pytest.mark.parametrize("content", ['"ab"', '[{"type": "text", "text": "a"}, {"text": "b"}]'])
def test_chat_messages(tmp_path, content):
    row = f'{{"messages": [{{"role": "User ", "content": {content}}}]}}'
    assert read(tmp_path, row) == [(1, [{"role": "user", "content": "ab"}])]


TOOL = {"name": "tide", "parameters": {"properties": {"portName": {}, "N": {}, "n": {}}}}
CALL = {"name": "tide", "arguments": '{"portName": "Oslo"}'}


@pytest.mark.parametrize("batch", [False, True])
@pytest.mark.parametrize("absent", [{}, {"content": None, "refusal": None}, {"content": []}])
@pytest.mark.parametrize("older", [False, True])
def test_tools_and_their_calls_come_as_chat_templates_take_them(tmp_path, batch, absent, older):
    tools, calls = ([{"type": "function", "function": function}] for function in (TOOL, CALL))
    messages = [
        {"role": "assistant", **absent, "function_call": CALL}
        if older
        else {"role": "assistant", **absent, "tool_calls": calls},
        {"role": "function" if older else "tool", "content": [{"type": "text", "text": "14:05"}]},
        {"role": "assistant", "content": None, "refusal": "No", "tool_calls": None},
    ]
    row = {"messages": messages, "n": 2} | ({"functions": [TOOL]} if older else {"tools": tools})
    if batch:
        row = {"custom_id": "A-1", "method": "POST", "url": "/v1/chat/completions", "body": row}
    (tmp_path / "rows").write_text(json.dumps(row))
    [prompt] = read_prompts(str(tmp_path / "rows"))
    decoded = {"type": "function", "function": {"name": "tide", "arguments": {"portName": "Oslo"}}}
    assert prompt.content == [
        {"role": "assistant", "content": "", "tool_calls": [decoded]},
        {"role": "tool", "content": "14:05"},
        {"role": "assistant", "content": "No", "refusal": "No"},
    ]
    assert (prompt.tools, prompt.unused) == (tools, {"n": 2})
    assert prompt.custom_id == ("A-1" if batch else None)


def test_a_developers_message_is_a_system_message(tmp_path):
    row = '{"messages": [{"role": "developer", "content": "a"}]}'
    assert read(tmp_path, row) == [(1, [{"role": "system", "content": "a"}])]


def test_a_batch_of_completions(tmp_path):
    row = '{"custom_id": "1", "url": "/v1/completions", "body": {"prompt": "a"}}'
    assert read(tmp_path, row) == [(1, "a")]


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        (b'{"prompt": "a"', "invalid JSON"),
        (b"plain text", "invalid JSON"),
        (b'"text"', "not an object"),
        (b'{"text": "a"}', "has neither"),
        (b'{"prompt": "a", "messages": []}', "has both"),
        (b'{"prompt": "a", "prompt": "b"}', "twice"),
        (b'{"prompt": 5}', "must be a string, but is 5"),
        (b'{"prompt": ""}', "is empty"),
        (b'{"prompt": "caf\xe9"}', "save the file as UTF-8"),
        (b'{"prompt": "\\ud800"}', "not valid Unicode"),
        (b'{"prompt": "a", "documents": "b"}', "must be a list of strings"),
        (b'{"prompt": "a", "documents": ["b", {"text": "c"}]}', "document 2 must be a string"),
        (b'{"prompt": "a", "documents": ["b", ""]}', "document 2 is empty"),
        (b'{"prompt": "a", "prefix": ["b"]}', '"prefix" must be a string'),
        (b'{"messages": [], "documents": ["b"]}', "have no place among"),
        (b'{"messages": []}', "at least one"),
        (b'{"messages": ["a"]}', "message 1 must be an object"),
        (b'{"messages": [{"role": "user", "content": [{"image": 1}]}]}', "not text"),
        (b'{"prompt": "a", "Prompt": "b"}', "twice"),
        (b'{"body": {"input": "a"}}', "has neither"),
        (b'{"messages": [{"role": "user", "content": null}]}', 'has no "content"'),
        (b'{"messages": [], "tools": "tide"}', "must be a list of objects"),
        (b'{"messages": [{"role": "assistant", "tool_calls": [{}]}]}', 'with a "name"'),
        (
            b'{"messages": [{"role": "a", "function_call": {"name": "f", "arguments": "{"}}]}',
            "must be a JSON object",
        ),
        pytest.param(b'{"prompt": ' + b"[" * 200_000, "nested too deeply", id="deep"),
    ],
)
def test_a_bad_row_is_named_by_file_line_and_cause(tmp_path, row, cause):
    with pytest.raises(kvcore.Error, match=f"prompts, line 2: .*{cause}"):
        read(tmp_path, b'{"prompt": "ok"}\n' + row + b'\n{"prompt": "ok"}\n')


@pytest.mark.parametrize(
    ("data", "cause"),
    [(b"\n \n", "no prompts"), (b"PK\x03\x04\x14\0", "binary")],
)
def test_a_file_without_prompts_is_refused(tmp_path, data, cause):
    with pytest.raises(kvcore.Error, match=cause):
        read(tmp_path, data)
