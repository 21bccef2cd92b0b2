import pytest

from truecast.data.tokens import Encoder, Tokenizer
from truecast.errors import UsageError
from truecast.spec import InputSpec


@pytest.mark.parametrize("name", ["decoder_input_ids", "position_ids"])
def test_an_input_that_text_does_not_give_is_not_filled_with_type_ids(name):
    names = ("input_ids", "attention_mask", name)
    specs = [InputSpec(name=input_name, dtype="int64", shape=(1, 8)) for input_name in names]
    with pytest.raises(UsageError, match=name):
        Encoder(Tokenizer("{}"), specs)
