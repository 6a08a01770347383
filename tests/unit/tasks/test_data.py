import csv
import io
import json

import pyarrow as pa
import pytest
from pyarrow import parquet

from moeval import GSM8K, Reply, Task
from moeval.engines.checkpoint import Checkpoint, Model
from moeval.tasks import data
from moeval.tasks.encoding import Encoder
from moeval.tasks.loaded import LoadedTask
from moeval.tasks.scoring import score_item
from moeval.util.errors import BadInput

CSV = '"Which, of\nthese?",None,1,NaN,é,B\n' * 5
CHOICES = [{"question": "Which, of\nthese?", "choices": ["None", "1", "NaN", "é"], "answer": 1}] * 5
QUESTIONS = [{"question": f"What is {n}\u2028 + 1?", "answer": f"#### {n + 1}"} for n in range(8)]
SAVED_AS = {
    "clean": str.encode,
    "bom": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "blank lines": lambda text: f"\n{text}\n \n".encode(),
    "trailing commas": lambda text: text.replace(",B\n", ",B,,\n").encode(),
    "no final newline": lambda text: text.rstrip().encode(),
}


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)


def authors_layout(folder, save=str.encode):
    for split in ("dev", "test"):
        write(folder / f"mmlu/{split}/anatomy_{split}.csv", save(CSV))
    for split in ("train", "test"):
        write(
            folder / f"gsm8k/{split}.jsonl", save("".join(json.dumps(q, ensure_ascii=False) + "\n" for q in QUESTIONS))
        )
    return folder


def assert_whole(folder):
    assert data.mmlu(folder, "anatomy") == {"dev": CHOICES, "test": CHOICES}
    assert data.gsm8k(folder) == {"train": QUESTIONS, "test": QUESTIONS}


@pytest.mark.parametrize("way", SAVED_AS)
def test_files_as_people_save_them_read_alike_and_none_stays_text(tmp_path, way):
    assert_whole(authors_layout(tmp_path / "my data", SAVED_AS[way]))


@pytest.mark.parametrize("separator", ",;\t")
@pytest.mark.parametrize("heading", ["", "sep={}\r\n", '\ufeff"SEP={}"\r\n'])
def test_a_csv_reads_alike_with_any_separator_that_spreadsheets_use(tmp_path, separator, heading):
    cells = ["a, b, c, d, e, A", "1;2;3;4;5;B", "1,5", 'a\t"b"', "x\ny"]
    csv.writer(saved := io.StringIO(), delimiter=separator).writerows([[*cells, "C"], [""] * 6] * 2)
    write(
        authors_layout(tmp_path) / "mmlu/test/anatomy_test.csv", (heading.format(separator) + saved.getvalue()).encode()
    )
    assert data.mmlu(tmp_path, "anatomy")["test"] == [{"question": cells[0], "choices": cells[1:], "answer": 2}] * 2


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("q;a;b;c;d;A\nq;a;b;c;A\n", ":2: expected .* semicolons"),
        ("q;a;b;c;d;A\nq,a,b,c,d,A\n", ":2: expected"),
        ("sep=;\nq,a,b,c,d,A\n", ":2: expected .* semicolons"),
        ("q,a,b,c,d,A\nq,,b,c,d,A\n", ":2: .*empty"),
        ("q; a; b; c; d; A\n", ":1: remove the spaces after the semicolons"),
        ("q,a\tb,c\td,e\tf,g\th,\tA\n", "commas or tabs.*sep="),
        ('"Hi" means\ta\tb\tc\td\tA\n', ":1: "),
        ('"Hi" means,a,b,c,d,A\n', ":1: .*quote"),
    ],
)
def test_a_csv_whose_cells_are_in_doubt_is_refused(tmp_path, text, message):
    write(authors_layout(tmp_path) / "mmlu/test/anatomy_test.csv", text.encode())
    with pytest.raises(BadInput, match=message):
        data.mmlu(tmp_path, "anatomy")


def test_shards_are_read_in_order_and_a_copy_does_not_stand_in_for_a_missing_one(tmp_path):
    (folder := authors_layout(tmp_path) / "gsm8k/main").mkdir()
    for index in (1, 0):
        table = pa.Table.from_pylist(QUESTIONS[4 * index :][:4])
        parquet.write_table(table, folder / f"test-0000{index}-of-00002.parquet")
    assert_whole(tmp_path)
    (second := folder / "test-00001-of-00002.parquet").write_bytes(b"PAR1")
    with pytest.raises(BadInput, match=second.name):
        data.gsm8k(tmp_path)
    second.unlink()
    parquet.write_table(table, folder / "test-00000-of-00002 (1).parquet")
    with pytest.raises(BadInput, match="one of 2 test files, and its folder holds 1"):
        data.gsm8k(tmp_path)


def test_a_download_of_the_hubs_parquet_files_reads_alike(tmp_path):
    for folder, splits, rows in (
        ("mmlu/anatomy", ("dev", "test"), CHOICES),
        ("gsm8k/main", ("train", "test"), QUESTIONS),
    ):
        (tmp_path / folder).mkdir(parents=True)
        for split in splits:
            table = pa.Table.from_pylist([row | {"subject": "anatomy"} for row in rows])
            parquet.write_table(table, tmp_path / folder / f"{split}-00000-of-00001.parquet")
    assert_whole(tmp_path)
    (tmp_path / "gsm8k/main/test-00000-of-00001.parquet").write_bytes(b"PAR1")
    with pytest.raises(BadInput, match=r"test-00000-of-00001\.parquet is truncated"):
        data.gsm8k(tmp_path)


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("gsm8k/test.jsonl", b'{"question": "a", "answer": "b"}\n{"question": "a", "ans', r"test\.jsonl:2: expected"),
        ("gsm8k/test.jsonl", b"", "is empty"),
        ("mmlu/test/anatomy_test.csv", b"q|a|b|c|d|A\n", r"anatomy_test\.csv:1: expected"),
        ("mmlu/test/anatomy_test.csv", b"question,A,B,C,D,answer\n", r"anatomy_test\.csv:1: expected"),
        ("mmlu/test/anatomy_test.csv", b'"' + b"x" * 200_000, r"anatomy_test\.csv:1: "),
        ("mmlu/test/anatomy_test.csv", CSV.encode("cp1252"), "not UTF-8"),
        ("mmlu/test/anatomy_test.csv", b",,,,,\n", "is empty"),
        ("mmlu/test/anatomy_test.csv", b'q, "a, b",c,d,A\n', r"csv:1: remove the spaces"),
        ("mmlu/test/anatomy_test.csv", b"q, a, b, c, d, A\n", r"csv:1: remove the spaces"),
        ("mmlu/test/anatomy_test.csv", b"q,a,b,c,d,A,B\n", r"csv:1: expected"),
    ],
    ids=[
        "cut short",
        "empty",
        "bars",
        "header",
        "open quote",
        "cp1252",
        "commas",
        "spaced quote",
        "spaced",
        "seven cells",
    ],
)
def test_a_broken_file_is_named_with_its_line(tmp_path, file, content, message):
    write(authors_layout(tmp_path) / file, content)
    with pytest.raises(BadInput, match=message):
        assert_whole(tmp_path)


@pytest.mark.parametrize(
    ("file", "rows", "message"),
    [
        ("mmlu/anatomy/test-00000-of-00001", [*CHOICES, CHOICES[0] | {"answer": None}], "row 5 lacks"),
        ("mmlu/anatomy/test-00000-of-00001", [CHOICES[0] | {"answer": -1}], "row 0 lacks"),
        ("gsm8k/main/test-00000-of-00001", [QUESTIONS[0] | {"answer": None}], "row 0 lacks"),
        ("gsm8k/main/test-00000-of-00002", QUESTIONS, "one of 2 test files, and its folder holds 1"),
    ],
)
def test_parquet_without_an_answer_or_a_shard_is_refused(tmp_path, file, rows, message):
    write(path := authors_layout(tmp_path) / f"{file}.parquet", b"")
    parquet.write_table(pa.Table.from_pylist(rows), path)
    with pytest.raises(BadInput, match=message):
        assert_whole(tmp_path)


def first_question(task, folder):
    loaded = LoadedTask(task, folder, Checkpoint(Model(name="canary")).tokenizer)
    return next(loaded.questions(loaded.subset(1)))


def test_prompt_settings_shape_the_request(tmp_path):
    folder = authors_layout(tmp_path)

    def request(**settings):
        return first_question(GSM8K(**settings), folder).requests[0]

    bos, plain = 2, request()
    assert (plain.prompt[0], plain.max_tokens, request(max_gen_toks=7).max_tokens) == (bos, 256, 7)
    assert request(add_bos_token=False).prompt == plain.prompt[1:]
    assert request(add_bos_token=True, apply_chat_template=True).prompt.count(bos) == 1
    assert len(request(num_fewshot=0).prompt) < len(plain.prompt) < len(request(system_prompt="Be brief.").prompt)
    assert request(max_prompt_tokens=9).prompt == plain.prompt[-9:]


def test_tensorrt_llms_mmlu_generates_two_tokens(tmp_path):
    question = first_question(Task("MMLU_Anatomy", protocol="trtllm"), authors_layout(tmp_path))
    assert [request.max_tokens for request in question.requests] == [2]
    assert "questions (with answers) about  anatomy." in question.instances[0].arguments[0]


@pytest.mark.parametrize(("text", "score"), [(" B", 1), ("B.", 1), ("Be", 1), (" A", 0), ("(B", 0), ("", 0)])
def test_tensorrt_llms_mmlu_checks_the_first_letter(text, score, tmp_path):
    task = Task("mmlu_anatomy", protocol="trtllm")
    loaded = LoadedTask(task, authors_layout(tmp_path), Checkpoint(Model(name="canary")).tokenizer)
    question = next(loaded.questions(loaded.subset(1)))
    assert score_item(loaded, question, [Reply((), (), "length", text=text)]).score == score


def test_a_chat_template_that_prints_today_prints_the_same_day_every_night():
    tokenizer = Checkpoint(Model(name="canary")).tokenizer
    tokenizer.chat_template = """{{ "It is " + strftime_now('%B %d, %Y') }}: {{ messages[0].content }}"""
    assert Encoder(tokenizer, None).chat([{"role": "user", "content": "hi"}]) == "It is January 01, 2025: hi"


def test_a_crlf_inside_a_cell_of_a_file_of_lf_lines_is_kept(tmp_path):
    authors_layout(tmp_path, lambda text: text.replace("of\n", "of\r\n").encode())
    assert {doc["question"] for doc in data.mmlu(tmp_path, "anatomy")["dev"]} == {"Which, of\r\nthese?"}
