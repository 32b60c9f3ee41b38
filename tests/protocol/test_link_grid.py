"""The grid takes nothing from a site's reply but its content or its code."""

from flwr.app import Error, Message, RecordDict
from flwr.supercore.inflatable.inflatable_object import get_all_nested_objects

from sottovoce.protocol.flower.link_grid import reply_to
from sottovoce.protocol.flower.simulation_grids import InProcessGrid


def test_a_reply_counts_as_from_whoever_was_asked_and_brings_no_text():
    InProcessGrid(None, 0)  # it gives this process the identity that a new message needs
    asked = Message(RecordDict(), 7, "train")
    forged = Message(Error(103, "words of its own"), reply_to=Message(RecordDict(), 8, "train"))
    contents = {id_: part.deflate() for id_, part in get_all_nested_objects(forged).items()}
    reply = reply_to(asked, forged.object_id, contents)
    assert (reply.metadata.src_node_id, reply.error.code, reply.error.reason) == (7, 103, None)
    assert not reply_to(asked, "root", {"root": b"rubbish"}).content
