import pytest

from tracestore.interop.webdataset.text import decode_json, decode_text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_edited_json_in_each_encoding_that_json_allows(encoding):
    data = '// mine\n{"name": "é//", "list": [1,],}'.encode(encoding)
    assert decode_json(data, edited=True) == {"name": "é//", "list": [1]}
    with pytest.raises(ValueError, match="isn't JSON at line 1, column 1"):
        decode_json(data)


def test_text_is_utf_8_and_no_other_encoding_is_guessed():
    assert decode_text("é".encode("utf-8-sig")) == "é"
    assert decode_text(b"a\0b\0") == "a\0b\0"
    for decode in (decode_text, decode_json):
        with pytest.raises(ValueError, match="line 2 isn't UTF-8 text"):
            decode('\n"é"'.encode("cp1252"))
