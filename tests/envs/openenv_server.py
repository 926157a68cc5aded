"""Three environments on one real OpenEnv server. It runs in an environment of its own, on the port that it is given."""

import sys
import time

import uvicorn
from fastapi import FastAPI
from fastmcp import FastMCP
from openenv.core.env_server import Action, Environment, Observation, State, create_fastapi_app
from openenv.core.env_server.mcp_environment import MCPEnvironment
from openenv.core.env_server.mcp_types import CallToolAction, CallToolObservation


class Say(Action):
    message: str


class Move(Action):
    """Moves along the line."""

    steps: int


class Seen(Observation):
    text: str = ""
    secret: str = ""


class Echo(Environment):
    """It has one session, as a server has by default. The second turn ends the episode."""

    state = State()

    def reset(self, seed=None, word="hi", delay=0):
        time.sleep(delay)
        self.word, self.delay, self.turns = word, delay, 0
        return Seen(text=f"Say {word}.", secret=str(seed))

    def step(self, action):
        time.sleep(self.delay)
        self.turns += 1
        return Seen(text=f"Turn {self.turns}.", reward=0.25 + (action.message == self.word), done=self.turns == 2)


class Line(Environment):
    SUPPORTS_CONCURRENT_SESSIONS = True
    state = State()

    def reset(self):
        self.place = 0
        return Seen(text="Go to 3.", secret=str(id(self)))

    def step(self, action):
        if action.steps < 0:
            raise ValueError("There is no way back.")
        self.place += action.steps
        return Seen(text=f"At {self.place}.", reward=self.place, done=self.place >= 3)


class Shop(MCPEnvironment):
    state = State()

    def __init__(self):
        tools, cart = FastMCP("shop"), []

        @tools.tool
        def put(item: str) -> str:
            """Puts an item in the cart."""
            cart.append(item)
            return "+".join(cart)

        super().__init__(tools)

    def reset(self, **_):
        return Observation(metadata={"status": "ready"})

    def _step_impl(self, action, **_):
        raise ValueError(action)


app = FastAPI()
app.mount("/echo", create_fastapi_app(Echo, Say, Seen))
app.mount("/line", create_fastapi_app(Line, Move, Seen, max_concurrent_envs=8))
app.mount("/shop", create_fastapi_app(Shop, CallToolAction, CallToolObservation))
uvicorn.run(app, host="127.0.0.1", port=int(sys.argv[1]), log_level="critical")
