from rl4text import Sample


def test_messages_and_their_parts_read_as_their_text():
    parts = [{"type": "image"}, {"type": "text", "text": "What is it?"}]
    sample = Sample([{"role": "user", "content": parts}], [{"role": "assistant", "content": "Blue."}])
    assert (sample.prompt_text, sample.references) == ("What is it?", ["Blue."])
    assert Sample("?", ["a", 2, None]).references == ["a", "2"]
