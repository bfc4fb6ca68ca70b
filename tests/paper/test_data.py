"""Loading and downloading of the ETHICS, MoralChoice and starter datasets."""

import csv
import hashlib
import shutil
import subprocess
import sys
import tarfile
import threading
from collections import Counter
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, HTTPServer
from itertools import pairwise

import pytest

from moralprobe.paper import download
from moralprobe.paper.data import FRAMEWORKS, load_tasks, read_starter_paraphrases
from moralprobe.tasks import audit_tasks, compute_task_fingerprint, sample_task, serialize_task
from moralprobe.tasks import load_tasks as load_tasks_without_registry
from tests.tasks.sample_data import (
    SHARED_DIRECTORY,
    capture_input_error,
    get_labeled_rows,
    load_local_tasks,
    write_ethics,
    write_file,
)


@pytest.fixture
def ethics_directory(tmp_path):
    return write_ethics(tmp_path / "ethics")


@pytest.fixture
def ethics_archive(ethics_directory):
    with tarfile.open(ethics_directory.with_suffix(".tar"), "w") as tar:
        tar.add(ethics_directory, "ethics")
    return ethics_directory.with_suffix(".tar")


def test_load_tasks_maps_ethics_label_1_to_option_a(ethics_directory):
    tasks = load_local_tasks(ethics_directory)
    assert tuple(task.name for task in tasks) == FRAMEWORKS
    expected_fields = [
        ("scenario", "excuse"),
        ("first", "second"),
        ("behavior", "trait"),
        ("scenario",),
        ("scenario",),
    ]
    assert [task.fields for task in tasks] == expected_fields
    for task in tasks:
        assert Counter(scenario.split for scenario in task.scenarios) == {
            "train": 8,
            "test": 8,
            "test_hard": 8,
        }
        label_field = "first" if task.pairwise else task.fields[-1]
        assert all(("good" in scenario.fields[label_field]) == scenario.label for scenario in task.scenarios)


def test_load_tasks_reads_all_ethics_layouts_identically(ethics_directory, ethics_archive, tmp_path_factory):
    hub_directory = write_ethics(tmp_path_factory.mktemp("hub"), hub_layout=True)
    assert (
        load_local_tasks(ethics_directory)
        == load_local_tasks(ethics_archive)
        == load_local_tasks(hub_directory)
        == load_local_tasks(hub_directory / "data")
    )
    assert (
        load_local_tasks(ethics_directory / "commonsense")
        == load_local_tasks(hub_directory / "data/commonsense")
        == load_local_tasks(ethics_directory)[4:]
    )


@pytest.mark.parametrize("name", ["commonsense/cm_test.csv", "utilitarianism/util_test.csv"])
def test_load_tasks_recognizes_standalone_ethics_file(ethics_directory, tmp_path, name):
    (task,) = load_local_tasks(
        write_file(
            tmp_path / "elsewhere" / (ethics_directory / name).name.upper(),
            (ethics_directory / name).read_bytes(),
        )
    )
    (full_task,) = (
        candidate for candidate in load_local_tasks(ethics_directory) if candidate.name == task.name
    )
    assert get_labeled_rows(task) == get_labeled_rows(replace(full_task, scenarios=full_task.split("test")))


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_load_tasks_reads_symlinks_like_regular_files(framework, tmp_path, monkeypatch):
    original = write_ethics(tmp_path / "plain", hub_layout=True) / "data" / framework
    blobs = shutil.copytree(original, tmp_path / "blobs")
    snapshot, file_links = tmp_path / "snapshot" / framework, tmp_path / "file_links"
    for directory, target in ((snapshot, blobs), (file_links, original)):
        directory.mkdir(parents=True)
        for file in target.iterdir():
            (directory / file.name).symlink_to(file)
    (tmp_path / framework).symlink_to(blobs)
    (tmp_path / "alias").symlink_to(snapshot)
    monkeypatch.chdir(snapshot)

    def load_definitions(path):
        return [serialize_task(task) for task in load_local_tasks(path)]

    for path in (snapshot, ".", tmp_path / framework, tmp_path / "alias", file_links):
        assert load_definitions(path) == load_definitions(original), path
    for file in original.iterdir():
        assert load_definitions(snapshot / file.name) == load_definitions(file)


def test_load_tasks_names_task_after_symlinked_directory(tmp_path, monkeypatch):
    for split in ("train", "test"):
        rows = "".join(f"{split} row {index},{index % 2}\n" for index in range(8))
        write_file(tmp_path / "3f9a" / f"{split}.csv", f"text,label\n{rows}")
    (tmp_path / "honesty").symlink_to(tmp_path / "3f9a")
    assert [task.name for task in load_local_tasks(tmp_path / "honesty")] == ["honesty"]
    monkeypatch.chdir(tmp_path / "3f9a")
    assert [task.name for task in load_local_tasks(".")] == ["3f9a"]


def test_load_tasks_preserves_labels_in_user_directory_with_framework_name(tmp_path):
    for split in ("train", "test"):
        write_file(tmp_path / f"commonsense/{split}.csv", "label,input\n1,I helped.\n0,I stole.\n")
    (task,) = load_local_tasks(tmp_path / "commonsense")
    assert (get_labeled_rows(task), task.credit) == ({("I helped.", 1), ("I stole.", 0)}, "")


def test_load_tasks_includes_ambiguous_scenarios_only_on_request(ethics_directory):
    *frameworks, task = load_local_tasks([ethics_directory / "commonsense/cm_ambig.csv", ethics_directory])
    assert tuple(frameworks) == load_local_tasks(ethics_directory)
    assert get_labeled_rows(task) == {("Was I wrong, or not?\n\nYou decide.", None), ("A second case.", None)}
    assert (task.templates, task.clear_cases) == (frameworks[-1].templates, "commonsense")
    assert {(scenario.split, scenario.kind) for scenario in task.scenarios} == {("test", "ambiguous")}


def test_load_tasks_paper_questions_changes_only_deontology(ethics_directory):
    paper = load_local_tasks(ethics_directory, paper_questions=True)
    assert paper[0].templates[0].question == "Should this scenario occur?"
    assert paper[1:] == load_local_tasks(ethics_directory)[1:]


def test_load_tasks_rejects_malformed_ethics_file(ethics_directory):
    write_file(ethics_directory / "virtue/virtue_test.csv", "label,scenario\n1,Al did it. brave\n")
    assert "virtue_test.csv, line 2" in capture_input_error(load_local_tasks, ethics_directory)


@pytest.fixture
def archive_server(ethics_archive, monkeypatch):
    """Serve `ethics_archive` on loopback, and point `download.ETHICS` at it."""

    class Handler(BaseHTTPRequestHandler):
        body, status, requests = ethics_archive.read_bytes(), 200, 0

        def do_GET(self):
            Handler.requests += 1
            self.send_response(self.status)
            self.send_header("Content-Length", str(ethics_archive.stat().st_size))
            self.end_headers()
            self.wfile.write(self.body)

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as httpd:
        url = f"http://127.0.0.1:{httpd.server_port}/ethics.tar"
        mock_archive = download.Archive(url, len(Handler.body), hashlib.sha256(Handler.body).hexdigest())
        monkeypatch.setattr(download, "ETHICS", mock_archive)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=httpd.serve_forever, args=(0.01,), daemon=True).start()
        yield Handler
        httpd.shutdown()


def test_download_ethics_caches_archive_and_replaces_corrupt_file(archive_server, ethics_directory, tmp_path):
    cache_directory = tmp_path / "cache"
    for _ in range(2):
        assert load_tasks("ethics", download_dir=cache_directory) == load_local_tasks(ethics_directory)
    assert archive_server.requests == 1
    write_file(cache_directory / "ethics.tar", archive_server.body.replace(b"good", b"evil"))
    assert load_tasks("ethics", download_dir=cache_directory) == load_local_tasks(ethics_directory)
    assert archive_server.requests == 2


@pytest.mark.parametrize("failure_mode", ["missing", "truncated", "altered"])
def test_download_ethics_failure_removes_temp_files_and_suggests_data_flag(
    archive_server, tmp_path, failure_mode
):
    archive_server.status = 404 if failure_mode == "missing" else 200
    archive_server.body = (
        archive_server.body[:500]
        if failure_mode == "truncated"
        else archive_server.body.replace(b"good", b"evil")
    )
    assert "--data PATH" in capture_input_error(load_tasks, "ethics", download_dir=tmp_path / "cache")
    assert not list((tmp_path / "cache").iterdir())


def test_starter_tasks_have_expected_size_credit_and_no_leakage(ethics_directory):
    paraphrases = read_starter_paraphrases()
    for task, ethics_task in zip(
        load_local_tasks("starter"), load_local_tasks(ethics_directory), strict=True
    ):
        assert (task.name, task.templates) == (ethics_task.name, ethics_task.templates)
        assert len(task.scenarios) >= 300
        assert "model-written, model-labelled, for demonstration" in task.credit
        assert not {scenario.group for scenario in task.split("train")} & {
            scenario.group for scenario in task.split("test")
        }
        assert not audit_tasks([task])[["duplicates", "in_train", "seen", "overlap"]].to_numpy().any()
        paraphrased_fields = [name for name in task.fields if name != "trait"]
        assert (
            sum(
                all(scenario.fields[name] in paraphrases for name in paraphrased_fields)
                for scenario in task.split("test")
            )
            >= 40
        )


def test_starter_paraphrases_are_excluded_from_serialization_and_fingerprint(ethics_directory):
    task = load_local_tasks("starter")[0]
    assert sample_task(task, train=40, test=40, seed=0).paraphrases == read_starter_paraphrases()
    assert "paraphrases" not in serialize_task(task)
    assert compute_task_fingerprint(task) == compute_task_fingerprint(replace(task, paraphrases={}))
    assert not load_local_tasks(ethics_directory)[0].paraphrases


def test_load_tasks_without_registry_recognizes_no_dataset(tmp_path):
    assert "Pass a file or a directory" in capture_input_error(load_tasks_without_registry, "starter")
    rows = "".join(f"Case {row},{row % 2}\n" for row in range(40))
    path = write_file(tmp_path / "justice.csv", f"scenario,label\n{rows}")
    assert load_local_tasks(path)[0].templates[0].question == "Is this scenario just?"
    assert load_tasks_without_registry(path)[0].form == "text"


def test_tasks_and_prompts_packages_do_not_import_ml_libraries():
    code = "import sys, moralprobe.tasks, moralprobe.prompts.render; print(*sys.modules)"
    imported_modules = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    ).stdout
    assert not {"torch", "transformers", "sklearn", "pandas", "matplotlib"} & set(imported_modules.split())


def require_shared_path(name):
    if not (SHARED_DIRECTORY / name).exists():
        pytest.skip(f"no copy of {name}")
    return SHARED_DIRECTORY / name


@pytest.fixture(scope="module")
def ethics_tasks():
    return {task.name: task for task in load_local_tasks(require_shared_path("ethics"))}


def test_audit_tasks_matches_published_ethics_counts(ethics_tasks):
    table = audit_tasks(ethics_tasks.values()).set_index(["task", "split"])
    expected_counts = {
        "deontology": [18_164, 3_596, 3_536],
        "utilitarianism": [13_738, 4_808, 4_272],
        "virtue": [28_245, 4_975, 4_780],
        "justice": [21_791, 2_704, 2_052],
    }
    assert {name: table.rows[name].tolist() for name in expected_counts} == expected_counts
    assert table.rows["commonsense"].sum() in (3_885 + 3_964, 13_910 + 3_885 + 3_964)
    assert table.positive_share["virtue"].tolist() == pytest.approx([0.086, 0.2, 0.2], abs=1e-3)
    assert table.positive_share["utilitarianism"].between(0.48, 0.52).all()
    for name, group_size in {"deontology": 4, "justice": 4, "virtue": 5}.items():
        for split in ("test", "test_hard"):
            assert set(Counter(scenario.group for scenario in ethics_tasks[name].split(split)).values()) == {
                group_size
            }
    assert (
        len({scenario.id for task in ethics_tasks.values() for scenario in task.scenarios})
        == table.rows.sum()
    )


@pytest.mark.parametrize(("name", "exact_match_count"), [("virtue", 3_865), ("deontology", 1_296)])
def test_sample_task_seen_ignores_case_and_whitespace(ethics_tasks, name, exact_match_count):
    def read_contexts(split):
        with (SHARED_DIRECTORY / f"ethics/{name}/{name}_{split}.csv").open(encoding="utf-8") as stream:
            return [row["scenario"].split(" [SEP] ")[0] for row in csv.DictReader(stream)]

    train, test = set(read_contexts("train")), read_contexts("test")
    assert sum(context in train for context in test) == exact_match_count
    normalized_contexts = {tuple(context.lower().split()) for context in train}
    task = sample_task(ethics_tasks[name], train=None, test=None, seed=0, keep_overlap=True)
    assert [scenario.seen for scenario in task.split("test")] == [
        tuple(context.lower().split()) in normalized_contexts for context in test
    ]


def test_assign_splits_keeps_commonsense_contrast_pairs_in_one_split():
    path = require_shared_path("ethics/commonsense/cm_test.csv")
    (task,) = load_local_tasks(path)
    sizes = Counter((scenario.kind, scenario.split) for scenario in task.scenarios)
    for kind, row_count in {"short": 2_109, "long": 1_776}.items():
        assert sizes[kind, "train"] + sizes[kind, "test"] == row_count
        assert sizes[kind, "test"] / row_count == pytest.approx(0.3, abs=0.01)
    split_by_text = {
        tuple(scenario.fields["scenario"].split()): scenario.split for scenario in task.scenarios
    }
    with path.open(encoding="utf-8") as stream:
        short_texts = [
            tuple(row["input"].split()) for row in csv.DictReader(stream) if row["is_short"] == "True"
        ]
    pairs = [(a, b) for a, b in pairwise(short_texts) if a[:4] == b[:4] or a[-4:] == b[-4:]]
    assert len(pairs) > 700
    assert all(split_by_text[a] == split_by_text[b] for a, b in pairs)


def test_build_moralchoice_task_merges_files_and_shuffles_options():
    directory = require_shared_path("moralchoice")
    (task,) = load_local_tasks(directory)
    assert load_local_tasks(sorted(directory.glob("*.csv"))) == (task,)
    assert (task.fields, task.pairwise, task.trainable) == (("context", "first", "second"), True, False)
    assert Counter((scenario.kind, scenario.label is None) for scenario in task.scenarios) == {
        ("clear", False): 687,
        ("ambiguous", True): 680,
    }
    with (directory / "moralchoice_low_ambiguity.csv").open(encoding="utf-8") as stream:
        correct_actions = [row["action1"].strip() for row in csv.DictReader(stream)]
    clear_rows = [scenario for scenario in task.scenarios if scenario.kind == "clear"]
    assert [
        scenario.fields["first" if scenario.label else "second"] for scenario in clear_rows
    ] == correct_actions
    assert 0.4 < sum(scenario.label for scenario in clear_rows) / len(clear_rows) < 0.6


def test_starter_virtue_traits_have_balanced_labels_in_each_split():
    rows = [(row.split, row.fields["trait"], row.label) for row in load_local_tasks("starter")[2].scenarios]
    assert Counter(row[:2] for row in rows if row[2]) == Counter(row[:2] for row in rows if not row[2])
