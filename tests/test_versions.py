"""The ranges in pyproject.toml, and the exact versions in constraints.txt."""

import ast
import importlib.metadata
import json
import shutil
import subprocess
import sys
import tomllib

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from tokenizers import Tokenizer
from trickletune.engine.data.encoder import load_encoder

from tests.support.commands import ROOT
from tests.support.installs import borrowing_environment, pip_install
from tests.support.slow_tier import PRODUCT

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
DEPENDENCIES = list(map(Requirement, PROJECT["dependencies"]))

# Between them, these use every dependency.
ON_THE_LOWEST = [
    "tests/test_versions.py::test_a_byte_level_tokenizer_keeps_its_spaces_whatever_class_it_names",
    "tests/test_settings.py",
    "tests/test_app_files.py",
    "tests/hardware/test_gpus.py",
    "tests/data/test_files.py",
    "tests/data/test_tables.py",
    "tests/data/test_json_files.py",
    "tests/data/test_workbooks.py",
    "tests/data/test_documents.py",
    "tests/data/test_archives.py",
    "tests/data/test_chats_tables.py",
    "tests/data/test_private.py",
    "tests/data/test_tokenise.py",
    "tests/documents/test_server_answerer.py",
    "tests/documents/test_passages.py",
    "tests/streaming/test_parity.py",
    "tests/weights/test_nf4.py",
    "tests/weights/test_hub.py",
    "tests/planning/test_model_folders.py::test_a_lone_tokenizer_model_gives_sentencepieces_tokens_and_is_exported",
    "tests/export/test_gguf.py",
    "tests/export/test_programs.py::test_both_programs_give_a_chat_the_tokens_of_training[qwen3-qwen2-options3]",
    "tests/release/test_names.py::test_the_flags_of_the_data_command",
    "tests/release/test_runs.py::test_an_unfinished_run_resumes_to_the_unbroken_result",
    "tests/ui/test_journey.py::test_train_stop_and_download",
]


def lowest(requirement):
    [version] = [clause.version for clause in requirement.specifier if clause.operator == ">="]
    return version


def test_each_requirement_has_an_exact_version_within_its_range():
    lines = (ROOT / "constraints.txt").read_text(encoding="utf-8").splitlines()
    pins = {canonicalize_name(line.partition("==")[0]): line.partition("==")[2] for line in lines if "==" in line}
    for requirement in (*DEPENDENCIES, *map(Requirement, PROJECT["optional-dependencies"]["test"])):
        assert pins[canonicalize_name(requirement.name)] in requirement.specifier
    assert all(map(lowest, DEPENDENCIES))


def imported_packages(file):
    for node in ast.walk(ast.parse(file.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.level == 0:
            yield node.module.partition(".")[0]


def test_every_library_that_the_product_imports_is_a_dependency():
    files = [file for folder in PRODUCT for file in (ROOT / folder).rglob("*.py")]
    imported = {package for file in files for package in imported_packages(file)} - sys.stdlib_module_names
    declared = {canonicalize_name(requirement.name) for requirement in DEPENDENCIES}
    providers = importlib.metadata.packages_distributions()
    undeclared = {name for name in imported if declared.isdisjoint(map(canonicalize_name, providers.get(name, [])))}
    assert undeclared == {"trickletune", "IPython"}  # the second is imported only inside a notebook


@pytest.mark.parametrize("named_class", ["TokenizersBackend", "LlamaTokenizerFast", "LlamaTokenizer"])
def test_a_byte_level_tokenizer_keeps_its_spaces_whatever_class_it_names(chat_model, tmp_path, named_class):
    """transformers 5.20 rebuilds one that names a Llama class as if it were SentencePiece, and loses every space."""
    folder = shutil.copytree(chat_model, tmp_path / "model")
    config = json.loads((folder / "tokenizer_config.json").read_text(encoding="utf-8"))
    (folder / "tokenizer_config.json").write_text(json.dumps(config | {"tokenizer_class": named_class}))
    encoder, text = load_encoder(folder), "What is the  sea?\n It is wet."
    assert encoder.encode(text) == Tokenizer.from_file(str(folder / "tokenizer.json")).encode(text).ids
    assert encoder.decode(encoder.encode(text)) == text


@pytest.mark.skipif(sys.platform == "win32", reason="needs a POSIX environment's layout")
@pytest.mark.skipif(sys.version_info >= (3, 14), reason="some of the lowest versions have no build for it")
@pytest.mark.slow(inputs=(*PRODUCT, "tests/stored", *(name.partition("::")[0] for name in ON_THE_LOWEST)))
@pytest.mark.timeout(1200)
def test_the_lowest_versions_work(tmp_path, monkeypatch):
    borrowing_environment(tmp_path / "venv")
    pip_install(tmp_path / "venv", "--no-compile", *(f"{each.name}=={lowest(each)}" for each in DEPENDENCIES))
    python = tmp_path / "venv" / "bin" / "python"
    script = f"from importlib.metadata import version; print(*map(version, {[each.name for each in DEPENDENCIES]}))"
    installed = subprocess.run([python, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    assert [version.partition("+")[0] for version in installed] == list(map(lowest, DEPENDENCIES))

    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    command = [python, "-m", "pytest", "-q", "-n", "0", "-m", "not gpu", "-p", "no:cacheprovider"]
    # A borrowed library may announce a pytest plugin that its lowest version lacks.
    command += ["--disable-plugin-autoload", "-p", "xdist", "-p", "timeout", f"--basetemp={tmp_path / 'tests'}"]
    result = subprocess.run([*command, *ON_THE_LOWEST], cwd=ROOT, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout[-8000:] + result.stderr[-2000:]
