import sys

import pytest

from sottovoce.errors import SottovoceError
from sottovoce.models.text import embed_sentences, text_digest, text_model


@pytest.mark.parametrize("use", [text_model, text_digest, lambda name: embed_sentences(name, ["calm"])])
def test_without_its_libraries_a_text_model_names_the_text_extra(use, monkeypatch):
    for library in ("huggingface_hub", "transformers", "sentence_transformers"):
        monkeypatch.setitem(sys.modules, library, None)
    with pytest.raises(SottovoceError, match=r'pip install "\.\[text\]"'):
        use("sentence-transformers/all-mpnet-base-v2")
