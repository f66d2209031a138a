"""tutti kv import and export, against the safetensors library."""

import json
import struct
import subprocess

import pytest
import torch
from huggingface_hub import save_torch_state_dict
from ranks import PATIENCE, ranks
from safetensors import SafetensorError, deserialize, safe_open
from safetensors.torch import load_file, save_file

from tutti.kvstore import Optimizer, Store

DTYPES = """bool uint8 int8 uint16 int16 uint32 int32 uint64 int64 float16 bfloat16 float32 float64 complex64
float8_e4m3fn float8_e5m2 float8_e4m3fnuz float8_e5m2fnuz float8_e8m0fnu float4_e2m1fn_x2"""


def kv(*arguments):
    return subprocess.run(["tutti", "kv", *arguments], capture_output=True, text=True, timeout=PATIENCE)


def round_trip(folder, *sources):
    for arguments in ["import", *sources, folder / "saved"], ["export", folder / "saved", folder / "out"]:
        done = kv(*arguments)
        assert done.returncode == 0, done.stderr
    return folder / "out"


def contents(*paths):
    """Returns the dtype, shape and bytes of each tensor, as the library reads them."""
    return {name: tensor for path in paths for name, tensor in deserialize(path.read_bytes())}


def test_every_dtype_and_shape_comes_back_with_the_metadata(tmp_path):
    tensors = {"scalar": torch.tensor(1.5), "empty": torch.ones(0, 3), "é/large": torch.arange(140_001.0)}
    for name in DTYPES.split():
        tensors[name] = torch.randint(2 if name == "bool" else 256, (3, 2, 16)).byte().view(getattr(torch, name))
    metadata = {"format": "pt", "note": 'a "b"\n é'}
    save_file(tensors, tmp_path / "in", metadata)
    out = round_trip(tmp_path, tmp_path / "in")
    assert contents(out) == contents(tmp_path / "in")
    with safe_open(out, "pt") as file:
        assert file.metadata() == metadata


@pytest.mark.parametrize("pattern", ["model", "model/*.json", "model/*.safetensors"])
def test_the_shards_of_a_model(tmp_path, pattern):
    (tmp_path / "model").mkdir()
    save_torch_state_dict({f"w{i}": torch.full((5, 50), i) for i in range(4)}, tmp_path / "model", max_shard_size=2500)
    shards = list(tmp_path.glob("model/*.safetensors"))
    assert len(shards) == 4
    assert contents(round_trip(tmp_path, *tmp_path.glob(pattern))) == contents(*shards)


def entry(dtype="F32", shape=(2,), offsets=(0, 8)):
    return {"dtype": dtype, "shape": shape, "data_offsets": offsets}


@pytest.mark.parametrize(
    ("header", "size", "good"),
    [
        ({"a": entry()}, 8, True),
        ({"b": entry(offsets=(8, 16)), "a": entry()}, 16, True),
        ({"a": entry("F6_E2M3", (4,), (0, 3)), "b": entry("F6_E3M2", (4,), (3, 6))}, 6, True),
        ({"a": entry()}, 7, False),
        ({"a": entry()}, 9, False),
        ({"a": entry(), "b": entry(offsets=(4, 12))}, 12, False),
        ({"a": entry(offsets=(4, 12))}, 12, False),
        ({"a": entry(offsets=(8, 0))}, 8, False),
        ({"a": entry(shape=(3,))}, 8, False),
        ({"a": entry(shape=(-1, -2))}, 8, False),
        ({"a": entry(shape=(2**62 + 2,))}, 8, False),
        ({"a": entry(shape=(2.0,))}, 8, False),
        ({"a": entry("f32")}, 8, False),
        ({"a": entry("F4", (3,), (0, 2))}, 2, False),
        ({"a": {"dtype": "F32", "shape": [2]}}, 8, False),
        ({"a": entry(), "__metadata__": {"n": 1}}, 8, False),
        ([], 0, False),
    ],
)
def test_what_the_library_refuses_is_refused(tmp_path, header, size, good):
    text, path = json.dumps(header).encode(), tmp_path / "in"
    path.write_bytes(struct.pack("<Q", len(text)) + text + bytes(range(size)))
    if good:
        assert contents(round_trip(tmp_path, path)) == contents(path)
        return
    with pytest.raises(SafetensorError):
        contents(path)
    assert "cannot import" in kv("import", path, tmp_path / "saved").stderr
    assert not (tmp_path / "saved").exists()


@ranks(1, backend=None)
def test_a_model_is_trained_between_import_and_export(rank, tmp_path):
    w, words = torch.randn(3, 4), torch.randn(5, 2).bfloat16()
    save_file({"w": w, "words": words}, tmp_path / "in")
    round_trip(tmp_path, tmp_path / "in", "--table", "words")
    with Store(optimizer=Optimizer("sgd", 1), checkpoints=tmp_path / "saved") as store:
        store.init("w", torch.zeros(3, 4))
        store.init_table("words", 2)
        store.push("w", torch.ones(3, 4))
        store.push_rows("words", [9], torch.ones(2))
        store.checkpoint()
    assert kv("export", tmp_path / "saved", tmp_path / "out").returncode == 0
    got = load_file(tmp_path / "out")
    assert got["w"].equal(w - 1) and got["words.ids"].tolist() == [0, 1, 2, 3, 4, 9]
    assert got["words"].equal(torch.cat([words.float(), -torch.ones(1, 2)]))
