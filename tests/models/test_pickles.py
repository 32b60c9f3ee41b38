"""Models that are published only as a pickle: refused everywhere, and usable once converted."""

import json
import os
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from typer.testing import CliRunner

from sottovoce.cli.main import app
from sottovoce.client import worker
from sottovoce.errors import SottovoceError
from sottovoce.models import speakers
from sottovoce.models.inputs.networks import describe, load_network
from sottovoce.models.pickles import convert_model, converted_weights
from sottovoce.models.text import embed_sentences
from tests.support.tiny_models import save_tiny

SOUND = np.random.default_rng(0).normal(0, 0.1, (1, 16_000)).astype(np.float32)
WAVLM = "microsoft/wavlm-base-plus"


@pytest.fixture(autouse=True)
def own_folders(tmp_path, monkeypatch):
    monkeypatch.setenv("SOTTOVOCE_MODELS", str(tmp_path / "models"))
    monkeypatch.setenv("SOTTOVOCE_CACHE", str(tmp_path / "cache"))


@pytest.fixture(scope="module")
def wavlm(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wavlm")
    save_tiny("wavlm", folder)
    return folder


def as_pickle(folder, *, shards=1, zipped=True):
    """Replace a folder's safetensors with a pickle, under the names that WavLM was published with."""
    tensors = {}
    for name, tensor in load_file(folder / "model.safetensors").items():
        name = name.replace("parametrizations.weight.original0", "weight_g")
        tensors[name.replace("parametrizations.weight.original1", "weight_v")] = tensor.clone()
    (folder / "model.safetensors").unlink()
    for shard in range(shards):
        path = folder / ("pytorch_model.bin" if shards == 1 else f"pytorch_model-{shard}.bin")
        torch.save(dict(list(tensors.items())[shard::shards]), path, _use_new_zipfile_serialization=zipped)
    return folder


def states_of(name):
    return load_network(describe(str(name)), 2)(SOUND)


def test_a_hub_model_is_refused_with_a_command_that_makes_it_work(wavlm, tmp_path, monkeypatch):
    import huggingface_hub

    published = as_pickle(shutil.copytree(wavlm, tmp_path / "published"))

    def download_file(_name, file):
        return (published / file).resolve(strict=True)

    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", lambda *_: None)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download_file)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", lambda *_, **__: published)
    with pytest.raises(SottovoceError, match=f"run: sottovoce convert-model {WAVLM}$"):
        describe(WAVLM)

    done = CliRunner().invoke(app, ["convert-model", WAVLM])
    assert done.exit_code == 0 and describe(WAVLM).sha256 in done.stdout
    assert sorted(path.name for path in (tmp_path / "models").rglob("*.*")) == [
        "config.json",
        "model.safetensors",
    ]
    torch.testing.assert_close(states_of(WAVLM), states_of(wavlm))


def test_the_same_weights_get_the_same_hash_however_they_were_pickled(wavlm, tmp_path):
    digests = set()
    for number, form in enumerate([{}, {"shards": 3}, {"zipped": False}]):
        folder = as_pickle(shutil.copytree(wavlm, tmp_path / str(number)), **form)
        assert convert_model(str(folder)) == folder
        digests.add(describe(str(folder)).sha256)
    assert len(digests) == 1


class MakesAFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


@pytest.mark.parametrize("content", ["a call", "no tensors", "damage"])
def test_a_pickle_of_anything_but_tensors_is_refused_and_never_run(tmp_path, content):
    path = tmp_path / "pytorch_model.bin"
    torch.save({"weight": MakesAFolder(tmp_path / "ran") if content == "a call" else "text"}, path)
    if content == "damage":
        path.write_bytes(path.read_bytes()[:100])
    with pytest.raises(SottovoceError, match="something other than tensors"):
        convert_model(str(tmp_path))
    assert list(tmp_path.iterdir()) == [path]


def test_a_folder_with_nothing_to_convert_says_so(tmp_path):
    with pytest.raises(SottovoceError, match=r"has no pytorch_model\.bin"):
        convert_model(str(tmp_path))


@pytest.mark.parametrize("part", [".", "2_Dense"])
def test_a_text_model_with_a_pickle_in_any_part_works_only_once_converted(tmp_path, part):
    library = pytest.importorskip("sentence_transformers", reason="it needs the text extra")
    import transformers

    (tmp_path / "vocab.txt").write_text("\n".join(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "calm"]))
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    transformers.BertModel(transformers.BertConfig(vocab_size=6, **sizes)).save_pretrained(tmp_path / "bert")
    transformers.BertTokenizer(str(tmp_path / "vocab.txt")).save_pretrained(tmp_path / "bert")
    model = library.SentenceTransformer(str(tmp_path / "bert"), device="cpu")
    model.append(library.sentence_transformer.modules.Dense(8, 4))
    model.save(str(tmp_path / "text"), create_model_card=False)
    assert len(json.loads((tmp_path / "text/modules.json").read_text())) == 3

    as_pickle(tmp_path / "text" / part)
    load = torch.load
    with pytest.raises(SottovoceError, match=r"has a pickle\. .* sottovoce convert-model"):
        embed_sentences(str(tmp_path / "text"), ["calm"])
    assert torch.load is load

    convert_model(str(tmp_path / "text"))
    expected = model.encode(["calm"], normalize_embeddings=True)
    np.testing.assert_allclose(embed_sentences(str(tmp_path / "text"), ["calm"]), expected, atol=1e-6)


def test_a_site_s_service_reads_only_what_was_converted_before(tmp_path, monkeypatch):
    approved = tmp_path / "approved.pt"
    other = tmp_path / "other.pt"
    torch.save({"weight": torch.ones(2)}, approved)
    torch.save({"weight": torch.zeros(2)}, other)
    converted_weights(approved)

    def first_use(*_):
        assert converted_weights(approved)["weight"].tolist() == [1, 1]
        converted_weights(other)

    monkeypatch.setattr(os, "environ", os.environ.copy())
    monkeypatch.setattr(torch, "load", pytest.fail)
    monkeypatch.setattr(worker, "DeployedSite", first_use)
    with pytest.raises(SottovoceError, match="a site's service never opens"):
        worker.serve("site", "corpus", "socket")


def test_ecapa_gives_what_speechbrain_s_own_parts_give(tmp_path):
    """Its weights are random here."""
    pytest.importorskip("speechbrain", reason="it needs the ecapa extra")
    from speechbrain.lobes.features import Fbank
    from speechbrain.lobes.models.ECAPA_TDNN import ECAPA_TDNN
    from speechbrain.processing.features import InputNormalization

    shape = {"kernel_sizes": [5, 3, 3, 3, 1], "dilations": [1, 2, 3, 4, 1], "attention_channels": 128}
    network = ECAPA_TDNN(80, channels=[1024, 1024, 1024, 1024, 3072], lin_neurons=192, **shape).eval()
    folder = tmp_path / "models" / speakers.ECAPA
    folder.mkdir(parents=True)
    torch.save(network.state_dict(), folder / "embedding_model.ckpt")

    samples = torch.from_numpy(SOUND)
    whole = torch.ones(1)
    mels = InputNormalization(norm_type="sentence", std_norm=False).eval()(Fbank(n_mels=80)(samples), whole)
    torch.testing.assert_close(speakers._ecapa()(samples), network(mels, whole)[:, 0], atol=1e-4, rtol=1e-3)
