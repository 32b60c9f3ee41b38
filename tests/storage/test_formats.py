"""Every flipped bit of a stored file is noticed, or changes nothing that is read."""

import json

import numpy as np
import pytest

from sottovoce.errors import SottovoceError
from sottovoce.server.folder import DATABASE, CoordinatorFolder, create_coordinator
from sottovoce.server.registry import SiteRegistry
from sottovoce.storage.formats import Format

FORMAT = Format(version=2, cure="Put it back.", editable=("proxy",))
FIELDS = {"round": 31, "used": {"a": 31}, "share": 0.25}


def misreadings(path, read):
    whole, right, wrong = path.read_bytes(), read(), 0
    for at in range(len(whole)):
        for bit in range(8):
            path.write_bytes(whole[:at] + bytes([whole[at] ^ 1 << bit]) + whole[at + 1 :])
            try:
                wrong += read() != right
            except SottovoceError as error:
                assert str(path) in str(error)
    return wrong


def read_json(path):
    with FORMAT.read(path) as fields:
        return fields


def test_no_flipped_bit_of_a_json_file_is_misread(tmp_path):
    FORMAT.write(path := tmp_path / "file", FIELDS)
    assert read_json(path) == FIELDS and misreadings(path, lambda: read_json(path)) == 0


def test_no_flipped_bit_of_an_array_file_is_misread(tmp_path):
    def read():
        with FORMAT.read_arrays(path) as (fields, arrays):
            return fields, {name: (value.dtype, value.tolist()) for name, value in arrays.items()}

    FORMAT.write_arrays(path := tmp_path / "file", FIELDS, {"w": np.arange(3, dtype=np.float32)})
    assert misreadings(path, read) == 0


def test_version_one_opens_without_a_checksum_and_so_can_be_misread(tmp_path):
    (path := tmp_path / "file").write_text(json.dumps({"version": 1, **FIELDS}))
    assert read_json(path) == FIELDS and misreadings(path, lambda: read_json(path)) > 0


def test_an_editable_key_may_be_changed_by_hand_and_saved_by_notepad(tmp_path):
    FORMAT.write(path := tmp_path / "file", FIELDS | {"proxy": None})
    path.write_text(path.read_text().replace("null", '"proxy:80"'), encoding="utf-8-sig")
    assert read_json(path)["proxy"] == "proxy:80"


def test_a_coordinator_notices_a_changed_letter_in_its_database(tmp_path):
    SiteRegistry(create_coordinator(folder := tmp_path / "coordinator", ["127.0.0.1"], 8443)).invite(
        "north", hours=1
    )
    (folder / DATABASE).write_bytes((folder / DATABASE).read_bytes().replace(b"north", b"forth"))
    with pytest.raises(SottovoceError, match="damaged"):
        CoordinatorFolder(folder)
