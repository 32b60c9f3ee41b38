"""Tiny random models of each pretrained family, saved as their makers save them."""

import pytest
import torch

FAMILIES = ("whisper", "wav2vec2", "hubert", "wavlm")
_CONVOLUTIONAL = {
    "hidden_size": 32,
    "num_hidden_layers": 3,
    "num_attention_heads": 2,
    "intermediate_size": 32,
    "conv_dim": (8, 8, 8),
    "conv_stride": (10, 8, 4),
    "conv_kernel": (10, 8, 4),
    "num_conv_pos_embeddings": 8,
    "num_conv_pos_embedding_groups": 2,
}
_WHISPER = {
    **dict.fromkeys(("d_model", "encoder_ffn_dim", "decoder_ffn_dim", "vocab_size"), 32),
    **dict.fromkeys(("encoder_attention_heads", "decoder_attention_heads"), 2),
    **dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id"), 1),
    "encoder_layers": 3,
    "decoder_layers": 1,
    "max_source_positions": 96,
    "init_std": 0.2,
}

WHISPER_TINY = {
    "d_model": 384,
    "encoder_ffn_dim": 1536,
    "encoder_attention_heads": 6,
    "encoder_layers": 2,
    "init_std": 0.05,
}


def save_tiny(family, folder, *, seed=0, shard="1GB", **changes):
    """Return the model, which for Whisper and wav2vec2 has its recogniser's head."""
    transformers = pytest.importorskip("transformers", reason="it needs the pretrained extra")
    names = ("WhisperForConditionalGeneration", "Wav2Vec2ForCTC", "HubertModel", "WavLMModel")
    kind = getattr(transformers, names[FAMILIES.index(family)])
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        model = kind(kind.config_class(**(_WHISPER if family == "whisper" else _CONVOLUTIONAL) | changes))
    model.save_pretrained(folder, max_shard_size=shard)
    return model.eval()


def save_tiny_text_model(folder):
    """Save a tiny random sentence model, so that no download is needed."""
    transformers = pytest.importorskip("transformers", reason="the text extra is not installed")
    pytest.importorskip("sentence_transformers", reason="the text extra is not installed")
    letters = "abcdefghijklmnopqrstuvwxyz"
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *letters, *(f"##{letter}" for letter in letters)]
    (folder / "vocab.txt").write_text("\n".join(words))
    transformers.BertTokenizer.from_pretrained(folder).save_pretrained(folder)
    shape = {"hidden_size": 48, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 48}
    transformers.BertModel(transformers.BertConfig(vocab_size=len(words), **shape)).save_pretrained(folder)
    return str(folder)
