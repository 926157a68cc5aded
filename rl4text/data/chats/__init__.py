"""The one place that turns messages into token ids, and token ids into messages.

`encoder.py` is the way in. It renders with `template.py`, finds a turn's edges with `turns.py`, and tokenises with
`text.py`. `responses.py` reads a turn back, by one of the `forms.py` in which model families write their `calls.py`.
`reasoning.py` knows where a message keeps its reasoning.
"""
