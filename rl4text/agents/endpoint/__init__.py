"""The user's own agent, trained through an HTTP endpoint that samples from the policy.

`agent.py` plays an episode. It has a worker's `host.py` run the function or program that `user_agent.py` describes.
That code calls `server.py`, where `apis/` translates each request for the episode's `session.py`. The session samples,
and `history.py` turns messages into token ids and keeps the calls that are trained on.
"""
