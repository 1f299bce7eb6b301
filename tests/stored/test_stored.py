"""Files that earlier versions stored open whole, and training goes on from them as it did then."""

import json
import shutil
import zipfile
from pathlib import Path

import keras
import numpy as np
import pytest
from helpers import close
from stored import make

VERSIONS = sorted(Path(__file__).parent.glob("format-*"))
each_version = pytest.mark.parametrize("folder", VERSIONS, ids=lambda path: path.name)


def test_some_stored_file_has_each_registered_class():
    text = b"".join(zipfile.ZipFile(v / "everything.keras").read("config.json") for v in VERSIONS)
    names = [name for name in keras.saving.get_custom_objects() if name.startswith("keras_nndl")]
    assert len(names) > 50 and [name for name in names if f'"{name}"'.encode() not in text] == []


@pytest.mark.slow
@pytest.mark.filterwarnings("error:Skipping variable loading")
@each_version
def test_models_and_checkpoints(folder, tmp_path):
    pytest.importorskip("keras", "3.16", "Keras opens no files of its later versions")
    results = make.carry_on(keras.saving.load_model(folder / "everything.keras"))
    results += make.checkpointed_run(shutil.copytree(folder / "run", tmp_path / "run"), 3)
    close(list(np.load(folder / "expected.npz").values()), results, 1e-3, 1e-4)


@each_version
def test_a_study(folder, tmp_path):
    rows = make.search(shutil.copytree(folder / "search", tmp_path / "search"), 3).rows()
    assert [row for row in rows if row["trial"] < 2] == json.loads(
        (folder / "search.json").read_text()
    )
    assert len(rows) == 3
