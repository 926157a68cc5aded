"""An MCP server. With an argument it serves HTTP on that port, and otherwise it reads standard input."""

import asyncio
import collections
import io
import os
import subprocess
import sys

import uvicorn
from mcp.server.mcpserver import Context, Image, MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from pydantic import BaseModel
from starlette.responses import Response

server = MCPServer("shop", log_level="CRITICAL")
carts = collections.defaultdict(list)
refusals = []


class Item(BaseModel):
    name: str


@server.tool()
def put(item: Item, context: Context) -> str:
    """Puts an item in the cart."""
    cart = carts[(context.headers or {}).get("mcp-session-id")]
    cart.append(item.name)
    return "+".join(cart)


@server.tool()
def about(context: Context) -> str:
    return f"{os.getpid()} {os.environ.get('SHOP_KEY')} {(context.headers or {}).get('x-key')}"


@server.tool()
async def wait(seconds: float) -> str:
    await asyncio.sleep(seconds)
    if seconds < 0:
        raise ToolError("Time cannot go back.")
    return "Waited."


@server.tool(structured_output=False)
def photo() -> list:
    from PIL import Image as Pillow

    Pillow.new("RGB", (16, 16), "red").save(data := io.BytesIO(), "png")
    return ["Here.", Image(data=data.getvalue(), format="png")]


@server.tool()
def spawn() -> str:
    """Starts a process that does not end with its input, as a browser."""
    return str(subprocess.Popen(["sleep", "600"], stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL).pid)


@server.tool()
def crash() -> str:
    os._exit(1)


@server.tool()
def refuse(status: int, context: Context) -> str:
    """From now on, this session's requests get that HTTP status."""
    refusals.append(((b"mcp-session-id", context.headers["mcp-session-id"].encode()), status))
    return "Refusing."


def behind_gateway(app):
    async def gateway(scope, receive, send):
        refused = (Response(status_code=status) for header, status in refusals if header in scope.get("headers", ()))
        await next(refused, app)(scope, receive, send)

    return gateway


if __name__ == "__main__" and sys.argv[1:]:
    uvicorn.run(behind_gateway(server.streamable_http_app()), port=int(sys.argv[1]), log_level="critical")
elif __name__ == "__main__":
    print("A banner, which is no message.", flush=True)
    server.run()
