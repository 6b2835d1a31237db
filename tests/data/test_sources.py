"""Data as datasets ship it: compressed, in shards, or with splits."""

import gzip
import json
from functools import partial
from pathlib import Path

import datasets
import fsspec
import pandas
import pytest

from ppo_gym import InputError, limits
from ppo_gym.data.locations import portable_source
from ppo_gym.data.prompts import Prompts

ROWS = [{"prompt": f"é{i}", "answer": str(i)} for i in range(4)]


def read(source):
    prompts = Prompts(source, "prompt")
    return sorted(prompts[i] for i in range(len(prompts)))


def save(name, rows):
    text = "".join(json.dumps(row) + "\n" for row in rows)
    if ".csv" in name:
        text = pandas.DataFrame(rows).to_csv(index=False)
    with fsspec.open(name, "wb", compression="infer") as file:
        file.write(text.encode("utf-16" if ".csv" in name else "utf-8"))
    return name


@pytest.mark.parametrize(
    "name", ["d.jsonl.gz", "d.ndjson", "d.csv.bz2", "d.json.xz", "d.jsonl.zst"]
)
def test_a_compressed_file(name):
    assert read(save(name, ROWS)) == read(ROWS)


def test_the_limit_is_on_the_unpacked_size(monkeypatch):
    monkeypatch.setattr(limits, "DATA_FILE", limits.Limit(1000, "bytes"))
    Path("d.txt.gz").write_bytes(gzip.compress(b"a\n" * 1000))
    with pytest.raises(InputError, match=r"Unpacked, d\.txt\.gz"):
        read("d.txt.gz")


@pytest.mark.parametrize("suffix", [".gz", ".bz2", ".xz", ".zst"])
def test_an_archive_is_read_to_its_end_or_refused(suffix):
    first, second = (Path(save(f"d.jsonl{suffix}", x)).read_bytes() for x in (ROWS[:1], ROWS[1:]))
    Path(f"d.jsonl{suffix}").write_bytes(first + second)
    assert read(f"d.jsonl{suffix}") == read(ROWS)
    for cut in (first[:-1], first[: len(first) // 2], first + second[:-9]):
        Path(f"d.txt{suffix}").write_bytes(cut)
        with pytest.raises(InputError, match=f"d.txt{suffix} cannot be unpacked"):
            read(f"d.txt{suffix}")


def save_each(*names):
    for name, row in zip(names, ROWS, strict=False):
        save(name, [row])


@pytest.mark.parametrize("source", ["set [v2]", "set [v2]#train", "set [v2]/**"])
def test_a_folder_gives_the_rows_of_all_its_files(source):
    save_each(*(f"set [v2]/{x}" for x in ("a.jsonl", "b.csv", "c/d[1].json.gz", "e.ndjson")))
    for note in ("README.md", "LICENSE", ".DS_Store", "~$lock.xlsx"):
        Path("set [v2]", note).write_text("No data.", "utf-8")
    assert read(source) == read(portable_source(source)) == read(ROWS)


@pytest.mark.parametrize(
    ("train", "test"),
    [
        ("train.csv", "test.jsonl"),
        ("qa_train_1.csv", "qa_test.csv"),
        ("train/a.csv", "test/b.csv"),
        ("training_data/train.csv", "training_data/test.csv"),
        ("trainset.csv", "testset.csv"),
        ("qaTrain.csv", "qaTest.csv"),
    ],
)
def test_like_names_in_a_folder_are_its_splits(train, test):
    save_each(f"set/{train}", f"set/{test}")
    assert (read("set"), read("set#test")) == (read(ROWS[:1]), read(ROWS[1:2]))


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("maths.csv", "driving_test_questions.csv"),
        ("train.csv", "driving_test.csv"),
        ("train.csv", "extra.csv"),
        ("maths.csv", "dev/more.csv"),
        ("maths.csv", "more.docx"),
        ("maths.csv", "notes.txt"),
    ],
)
def test_a_file_that_may_not_belong_to_the_others_is_named(first, second):
    save_each(f"set/{first}", f"set/{second}")
    with pytest.raises(InputError, match=second):
        read("set")


def test_a_dataset_s_transform_is_applied():
    def transform(batch):
        return {"prompt": [f"Say {x}" for x in batch["answer"]]}

    dataset = datasets.Dataset.from_list(ROWS).with_transform(transform)
    assert read(dataset) == [(f"Say {i}", {}) for i in range(4)]


def test_the_limit_on_columns_holds_for_a_table():
    save("d.csv", [{"prompt": "q"} | dict.fromkeys(range(10_000), "a")])
    with pytest.raises(InputError, match="10,001 columns"):
        read("d.csv")


@pytest.mark.parametrize("source", ["shards", "shards/*.jsonl*", "**/part-?.*"])
def test_shards(source):
    save("shards/part-0.jsonl", ROWS[:1])
    save("shards/part-1.jsonl", [{"Prompt": x["prompt"], "answer": x["answer"]} for x in ROWS[1:]])
    assert read(source) == read(ROWS)


@pytest.mark.parametrize("saved_by", ["the hub", "save_to_disk"])
def test_a_dataset_s_splits_stay_apart(saved_by):
    splits = {"train": ROWS[:3], "test": ROWS[3:]}
    if saved_by == "the hub":
        for name, rows in splits.items():
            datasets.Dataset.from_list(rows).to_parquet(f"set/data/{name}-00000-of-00001.parquet")
    else:
        parts = {name: datasets.Dataset.from_list(rows) for name, rows in splits.items()}
        datasets.DatasetDict(parts).save_to_disk("set")
    assert (read("set"), read("set#test")) == (read(ROWS[:3]), read(ROWS[3:]))
    with pytest.raises(InputError, match=r'no split "dev" \(found: train, test\)'):
        read("set#dev")


def test_a_hub_name_with_a_config_and_a_split(monkeypatch, tmp_path):
    """A local folder stands in for the repository."""
    save("repository/a.jsonl", ROWS[:1]), save("repository/b.jsonl", ROWS[1:])
    configs = [
        {"config_name": x, "data_files": [{"split": "test", "path": f"{x}.jsonl"}]} for x in "ab"
    ]
    Path("repository/README.md").write_text(
        f"---\n{json.dumps({'configs': configs})}\n---\n", "utf-8"
    )

    def load(real, place, *args, **options):
        assert place == "owner/name"
        return real("repository", *args, cache_dir=tmp_path / "cache", **options)

    for name in ("load_dataset", "load_dataset_builder"):
        monkeypatch.setattr(datasets, name, partial(load, vars(datasets)[name]))
    assert read("owner/name#b:test") == read(ROWS[1:])
    with pytest.raises(InputError, match="CONFIG:SPLIT"):
        read("owner/name")


@pytest.mark.parametrize("source", ["shards", "shards/*"])
def test_a_run_on_shards_reads_only_its_own(cli, refusal, train_text, save_classifier, source):
    save("shards/0.jsonl", [{"prompt": "a" * i} for i in range(1, 9)])
    cli(f"{train_text} --prompts {source} --reward {save_classifier()}")
    cli("eval run")
    Path("shards/1.jsonl").write_text('{"hunter2": 1, "prompt": ["hunter2"]}', "utf-8")
    assert "hunter2" not in refusal("eval run")
