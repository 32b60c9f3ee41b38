"""Opening any bundle, even one whose encoder needs torch. For the others, this imports none."""

from pathlib import Path
from typing import TYPE_CHECKING, cast

from sottovoce.audio.frontend import FrontEnd
from sottovoce.errors import SottovoceError
from sottovoce.runtime.bundle import Bundle, PretrainedEncoder, PretrainedInput, load_bundle
from sottovoce.runtime.litert import LiteEncoder

if TYPE_CHECKING:
    from sottovoce.models.inputs.base import Input


def open_model(path: Path) -> Bundle:
    """Do what ``load_bundle`` does, and find or fetch any pretrained encoder that the bundle names."""
    return load_bundle(path, open_pretrained)


def open_pretrained(encoder: PretrainedEncoder, front_end: FrontEnd) -> PretrainedInput:
    """Return a bundle's pretrained encoder, if this machine has the libraries and the very same weights."""
    try:
        from sottovoce.models.inputs.networks import describe
        from sottovoce.models.inputs.pretrained import Pretrained
    except ImportError as error:
        raise SottovoceError(
            f"Its encoder, {encoder.name}, needs torch and transformers, and {error.name} is not installed. "
            'Install the full Sottovoce: run pip install ".[pretrained]" in its folder.'
        ) from error
    return Pretrained(front_end, describe(encoder.name, encoder.sha256), encoder.layer, encoder.projection)


def bundle_input(bundle: Bundle) -> "Input":
    """Return the input of a bundle's model. It caches the embeddings of the first member's encoder."""
    from sottovoce.models.inputs.mel import EncodedMel

    encoder = bundle.scorer.members[0].encode
    if isinstance(encoder, LiteEncoder):
        return EncodedMel(bundle.scorer.front_end, encoder)
    return cast("Input", bundle.pretrained)
