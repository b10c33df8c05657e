import hashlib
import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import pytest

from fewshot_gp.data.download import Source, ensure_present
from fewshot_gp.data.episodic_sets import EPISODIC_SETS
from fewshot_gp.errors import FewShotError


def visible(root):
    return [path.name for path in root.iterdir() if path.suffix != ".lock"]


@pytest.mark.parametrize(("name", "base"), [("cub", ""), ("omniglot", "omniglot")])
def test_a_missing_benchmark_is_fetched_and_unpacked(name, base, server, data_root, tmp_path):
    served, address = server
    sources = []
    for source in EPISODIC_SETS[name].sources:
        file = Path(shutil.make_archive(served / source.target, source.archive, data_root / base, source.member))
        sources.append(replace(source, url=f"{address}/{file.name}", md5=hashlib.md5(file.read_bytes()).hexdigest()))
    fetched = replace(EPISODIC_SETS[name], sources=sources).load(tmp_path / "root", download=True)
    assert fetched["test"].labels == EPISODIC_SETS[name].load(data_root, download=False)["test"].labels


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (None, {}, "404"),
        (b"\n<!DOCTYPE html><p>Quota exceeded", {}, "web page"),
        (b"data", {"md5": "0" * 32}, "MD5"),
        (b"data", {"archive": "zip"}, "zip"),
        (b"data", {"archive": "gztar"}, "tar"),
    ],
)
def test_a_bad_download_is_explained_and_never_kept(content, options, message, server, tmp_path):
    served, address = server
    if content:
        (served / "file").write_bytes(content)
    with pytest.raises(FewShotError, match=rf"(?s)download failed.*{message}.*--data.root"):
        ensure_present("X", [Source("x/file", f"{address}/file", **options)], tmp_path / "root", download=True)
    assert visible(tmp_path / "root") == []


def test_parallel_runs_share_one_download(server, tmp_path):
    served, address = server
    (served / "file").write_bytes(b"data" * 100_000)
    with ThreadPoolExecutor(4) as pool:
        list(
            pool.map(lambda _: ensure_present("X", [Source("x", f"{address}/file")], tmp_path / "root", True), range(4))
        )
    assert visible(tmp_path / "root") == ["x"]
    assert (tmp_path / "root/x").stat().st_size == 400_000
