"""Control messages and stored rows."""

import msgpack
import numpy as np
import pytest

from iceflow.codec.messages import Count, Message, decode, decode_row, encode
from iceflow.model.errors import Malformed, StoreError


class Greeting(Message):
    text: str
    times: Count = 1


def test_a_message_is_a_map_with_its_wire_format_and_may_have_further_fields():
    assert msgpack.unpackb(encode(Greeting("hi"))) == {"v": 1, "text": "hi", "times": 1}
    assert decode(msgpack.packb({"text": "hi", "later": [], "v": 1}), Greeting) == Greeting("hi")


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"text": "hi"}, "missing required field `v`"),
        ({"v": 0, "text": "hi"}, "wire format"),
        ({"v": 2, "text": "hi"}, "wire format"),
        ({"v": 1, "text": "hi", "times": -1}, "times"),
        ({"v": 1, "text": b"hi"}, "text"),
        (["hi"], "Expected `object`"),
    ],
)
def test_any_other_shape_is_malformed(fields, cause):
    with pytest.raises(Malformed, match=cause):
        decode(msgpack.packb(fields), Greeting)


def test_a_file_name_that_is_not_utf_8_can_be_sent():
    assert decode(encode(Greeting("caf\udce9")), Greeting).text == "caf\\udce9"


def test_instances_of_subclasses_are_sent_as_plain_values():
    assert decode(encode({np.str_("rate"): np.float64(1.5)}), dict[str, float]) == {"rate": 1.5}


def test_a_row_that_cannot_be_read_is_a_fault_of_the_store():
    with pytest.raises(StoreError, match="cannot be read"):
        decode_row(b"\xc1", Greeting)
